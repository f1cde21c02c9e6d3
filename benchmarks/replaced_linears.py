"""This times whole transformers models before and after `gemmscope.nn.replace_linears`, in turns, on a GPU.

python -m benchmarks.replaced_linears [--compile] [MODEL...]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.torch_models import BF16, decoder, encoder
from gemmscope import nn

_LLAMA = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip
_BERT = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
MODELS = {
    "gpt2-medium": partial(decoder, "GPT2LMHeadModel", BF16, 8, 1024, n_embd=1024, n_layer=24, n_head=16),
    "bert-large": partial(encoder, "BertForMaskedLM", BF16, 32, 384, **_BERT),
    "llama-3.2-1b": partial(decoder, "LlamaForCausalLM", BF16, 4, 2048, **_LLAMA),
}
_WARM_UPS, _ROUNDS = 3, 9


def step_of(net: Any, tokens: Any) -> Callable[[], None]:
    """Both kinds of step compute every position's logits."""
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-6, fused=True)

    def train() -> None:
        net(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return train if net.training else torch.no_grad()(lambda: net(input_ids=tokens))


def time_ms(step: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def compare(name: str, trains: bool, compiles: bool) -> None:
    with torch.device("cuda"):
        plain, arguments = MODELS[name]()
    plain.config.use_cache = False
    replaced = copy.deepcopy(plain.train(trains))
    start, report = time.perf_counter(), nn.replace_linears(replaced)
    print(
        f"{name}, {'training' if trains else 'inference'}; replacing took {time.perf_counter() - start:.1f} s\n{report}"
    )
    nets = (torch.compile(net) if compiles else net for net in (plain, replaced))
    steps = [step_of(net, arguments["input_ids"]) for net in nets]
    rounds = [list(map(time_ms, steps)) for _ in range(_WARM_UPS + _ROUNDS)][_WARM_UPS:]
    before_ms, after_ms = map(statistics.median, zip(*rounds, strict=True))
    print(f"Measured: {before_ms:.1f} ms before and {after_ms:.1f} after, {before_ms / after_ms:.3f}x\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--compile", action="store_true", help="compile both models")
    arguments = parser.parse_args()
    for name in arguments.models or MODELS:
        for trains in (True, False):
            compare(name, trains, arguments.compile)


if __name__ == "__main__":
    main()
