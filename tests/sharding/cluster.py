"""This runs every rank of a split model in turn on the CPU, in float64, and does what NCCL would between them."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from engine.base.arrays import NUMPY
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.ops.collective import Bubble, Collective
from engine.ops.loss import LossGrad
from engine.passes.precision import with_precision
from engine.passes.sharding import rank_graph
from engine.workload.models.transformer import transformer_graph
from engine.workload.splits import ranks_of

EXPERT = re.compile(r"(.*\.moe\.)(rest\.|idle\.)?((?:up|down)\..*)")
ADDED_ONCE = re.compile(
    r".*(attn\.out|cross\.out|(mlp|moe|rest|shared)\.down)\.bias\.weight|.*embed\.positions\.weight"
)


class Rank(NamedTuple):
    stage: int
    copy: int
    part: int


def drawn(tensor):
    values = draw(tensor, 0)
    if tensor.role == "gradient":
        return np.zeros(tensor.shape)
    return values if tensor.dtype.is_index else values.astype(float) * (5 if tensor.is_weight else 1)


class Cluster:
    def __init__(self, model):
        self.model, self.ranks = model, ranks_of(model)
        unsplit = dict.fromkeys(("tensor_parallel", "expert_parallel", "pipeline_parallel", "data_parallel"), 1)
        whole = model.model_copy(update=unsplit | {"sharding": "none", "batch": model.batch * self.ranks.data})
        self.whole = with_precision(transformer_graph(whole), whole)
        self.expected = {name: drawn(tensor) for name, tensor in self.whole.sources.items()}
        evaluate(NUMPY, self.whole.ops, self.expected)
        self.graphs, self.layers, self.values = {}, {}, defaultdict(dict)
        for rank in map(Rank._make, product(*map(range, (self.ranks.pipeline, self.ranks.data, self.ranks.tensor)))):
            layers = with_precision(transformer_graph(model, rank.copy * self.ranks.tensor + rank.part), model)
            self.layers[rank], self.graphs[rank] = layers, rank_graph(layers, model, rank.stage)

    def run(self):
        programs = {rank: self._program(rank) for rank in self.graphs}
        waiting = {rank: next(program, None) for rank, program in programs.items()}
        while any(waiting.values()):
            rank, peers = next((r, found) for r, op in waiting.items() if op and (found := self._ready(r, waiting)))
            if isinstance(waiting[rank], Collective):
                self._exchange({peer: waiting[peer] for peer in peers})
            waiting |= {peer: next(programs[peer], None) for peer in peers}
        return self

    def _program(self, rank):
        """Run the rank's ops. It yields each collective, and the name of each tensor that another stage computes."""
        values, graph = self.values[rank], self.graphs[rank]
        of_stages = {tensor.name for op in self.layers[rank].ops for tensor in op.outputs}
        for op in graph.ops:
            for tensor in (each.base for each in op.inputs if each.name not in values):
                if tensor.name in of_stages:
                    assert op.label == "send" and op.transfer.nbytes == tensor.nbytes
                    yield tensor.name
                    values[tensor.name] = self._from_neighbour(rank, tensor.name)
                else:
                    values[tensor.name] = self._source(rank, tensor)
            if isinstance(op, Collective):
                if not (isinstance(op, Bubble) or op.label == "send"):
                    yield op
            elif op.name.endswith("attn.residual") and self.model.parallel != "none" and rank.part:
                values[op.output.name] = values[op.inputs[0].name]  # the all-reduce must count the residual once
            else:  # a rank's loss is the mean over its own batch
                averaged = replace(op, scale=op.scale / self.ranks.data) if isinstance(op, LossGrad) else op
                evaluate(NUMPY, [averaged], values)

    def _from_neighbour(self, rank, name):
        for other in (rank._replace(stage=rank.stage + step) for step in (-1, 1)):
            if other in self.graphs and name in [tensor.name for tensor in self.graphs[other].outputs]:
                return self.values[other].get(name)

    def _ready(self, rank, waiting):
        if isinstance(op := waiting[rank], str):
            return [rank] if self._from_neighbour(rank, op) is not None else None
        number, size = list(self.graphs).index(rank), op.transfer.ranks
        first = number - number // op.transfer.stride % size * op.transfer.stride
        peers = list(self.graphs)[first :: op.transfer.stride][:size]
        calls = {isinstance(each := waiting[peer], Collective) and each.transfer._replace(nbytes=0) for peer in peers}
        return peers if len(calls) == 1 else None

    def _exchange(self, ops):
        first = next(iter(ops.values()))
        sent = [[self.values[rank][tensor.name] for tensor in op.inputs] for rank, op in ops.items()]
        by_tensor = list(zip(*sent, strict=False))
        exchanged = self._all_to_all(ops, sent) if first.label == "all_to_all" else None
        for place, (rank, op) in enumerate(ops.items()):
            if exchanged:
                results = exchanged[place]
            elif op.label == "all_reduce":
                results = [sum(terms) for terms in by_tensor]
            elif op.label == "reduce_scatter":
                results = [shard(sum(terms), len(ops), place) for terms in by_tensor]
            else:
                results = [np.concatenate(parts, axis=-1) for parts in by_tensor]
            if op.layer == "optimizer":
                self.values[rank] |= {f"{each.name}.whole": all_ for each, all_ in zip(op.inputs, results, strict=True)}
                continue
            for tensor, result in zip(op.outputs, results, strict=True):
                assert 0 <= result.size - tensor.size < (len(ops) if op.label == "all_gather" else 1)
                self.values[rank][tensor.name] = result.ravel()[: tensor.size].reshape(tensor.shape)

    def _all_to_all(self, ops, sent):
        """Give each row the number of its choice among all the copies', and move it to where that belongs."""
        name = next(iter(ops.values())).name
        is_outbound = ("_back" in name) == name.endswith(".grad")
        at_tokens, at_experts = zip(*(self._choices_of(rank, list(ops), name) for rank in ops), strict=True)
        origins, destinations = (at_tokens, at_experts) if is_outbound else (at_experts, at_tokens)
        rows = {}
        for numbers, arrays in zip(origins, sent, strict=True):
            rows |= dict(zip(numbers, in_order(arrays), strict=True))
        return [
            undealt([rows[n] for n in numbers], op.outputs)
            for numbers, op in zip(destinations, ops.values(), strict=True)
        ]

    def _choices_of(self, rank, peers, name):
        """Return the choices whose rows the rank sends for its tokens, and those that its experts get, in order."""
        experts, ranks, copy = self.model.experts, self.ranks, peers.index(rank)
        if self.model.routing == "balanced":
            each = self.model.batch * (1 if self.model.mode == "decode" else self.model.seq_len) * experts.top_k
            own, subset = self.expert_rank(rank), self.expert_rank(rank) % ranks.expert_subsets
            numbers = range(each * len(peers))
            sent = [n for n in numbers if n // each == copy and n % ranks.expert_subsets == subset]
            return sent, [n for n in numbers if n % experts.count % ranks.expert == own]
        chosen = np.concatenate([self.values[peer][f"{name.partition('.')[0]}.moe.choices"].ravel() for peer in peers])
        numbers, each = np.argsort(chosen, kind="stable"), len(chosen) // len(peers)
        return numbers[numbers // each == copy], numbers[np.isin(chosen[numbers], self.experts_of(rank))]

    def expert_rank(self, rank):
        subsets = self.ranks.expert_subsets
        return (rank.copy * subsets + rank.part // (self.ranks.tensor // subsets)) % self.ranks.expert

    def experts_of(self, rank):
        count, ranks, own = self.model.experts.count, self.ranks.expert, self.expert_rank(rank)
        return (
            np.arange(own, count, ranks) if self.model.routing == "balanced" else np.split(np.arange(count), ranks)[own]
        )

    def _source(self, rank, tensor):
        name = tensor.name.removesuffix(".shard")
        if tensor.role == "gradient" or (tensor.table and name.startswith("moe.") and name != "moe.preferences"):
            return drawn(tensor)
        values = self.share(rank, name, self.expected.get)
        if ADDED_ONCE.fullmatch(name) and rank.part % self._ranks_across(name):
            values = 0 * values
        if name.endswith("embed.tokens"):  # another rank's token gives zeros here
            rows = self.model.vocab // self.ranks.tensor
            values = np.where(values // rows == rank.part, values % rows, rows)
            table = (
                next(op for op in self.graphs[rank].ops if op.name == name.replace("tokens", "lookup")).inputs[0].name
            )
            self.values[rank][table] = WithZeroRow.of(self.values[rank][table])
        return self.shard_of(rank, name, values) if name != tensor.name else values

    def _ranks_across(self, name):
        return self.ranks.tensor // (self.ranks.expert_subsets if EXPERT.fullmatch(name) else 1)

    def shard_of(self, rank, name, values):
        sharing = self.ranks.exchanging if EXPERT.fullmatch(name) else 1
        return shard(values, self.ranks.data // sharing, rank.copy // sharing)

    def share(self, rank, name, whole_of):
        """Return the rank's share of a source of the unsplit model, or of whatever `whole_of` gives for its name."""
        model, shape = self.model, self.layers[rank].sources[name].shape
        if EXPERT.fullmatch(name):
            values = self._own_experts(rank, name, whole_of)
        else:
            values = whole_of("head.lm.weight" if name == "embedding.weight" and model.ties_head else name)
        if name.endswith(".past"):
            values = np.split(values, self.ranks.data)[rank.copy]
        elif name.endswith(("input", "tokens", "labels", "targets", "preferences")):
            by_copy = values.reshape(-1, self.ranks.data, model.batch, *values.shape[1:][: values.dtype == float])
            return by_copy[:, rank.copy].reshape(shape)
        elif ".moe.router." in name and model.routing == "balanced" and (model.mode == "decode" or model.seq_len == 1):
            values = np.roll(values, -rank.copy * model.batch * model.experts.top_k, axis=0)  # each copy deals on
        own = shape if values.ndim == len(shape) else (len(values), shape[0] // len(values), shape[1])
        for axis in (axis for axis, size in enumerate(own) if size != values.shape[axis]):
            values = np.take(values, self._indices(rank, name, values.shape[axis], own[axis]), axis)
        return values.reshape(shape)

    def _own_experts(self, rank, name, whole_of):
        start, _, end = EXPERT.fullmatch(name).groups()
        names = [start + group + end for group in ("", "rest.")]
        count = self.model.experts.count

        def experts_in(graph, group):
            return graph.sources[re.sub(r"(up|down)\..*", r"\1.weight", group)].shape[0]

        groups = [(whole_of(each), experts_in(self.whole, each)) for each in names if each in self.whole.sources]
        stacked = np.concatenate(
            [each.reshape(size, -1, *each.shape[-1:][: "bias" not in name]) for each, size in groups]
        )
        own = stacked[[each for each in self.experts_of(rank) if each < min(count, len(stacked))]]
        first = experts_in(self.layers[rank], names[0])
        return own[:first] if name == names[0] else own[first:]

    def _indices(self, rank, name, size, own):
        model, ranks = self.model, self._ranks_across(name)
        part, places = rank.part % ranks, np.arange(size)
        if ".qkv." in name and ranks > (kv_heads := model.kv_heads or model.heads):
            *queries, key, value = places.reshape(kv_heads, -1, model.head_width)[part * kv_heads // ranks]
            sharing = ranks // kv_heads
            return np.concatenate([*np.split(np.array(queries), sharing)[part % sharing], key, value])
        if ".attn.down." in name:  # the queries are divided, and the latent vector is whole on every rank
            queries = model.heads * model.head_width
            return np.concatenate([np.split(places[:queries], ranks)[part], places[queries:]])
        if model.gated and re.search(r"\.up\.(bias\.|lora_b\.)?weight", name):
            return places.reshape(2, ranks, -1)[:, part].ravel()
        return places[part * (size // own) // ranks * own :][:own]


class WithZeroRow(np.ndarray):
    """A lookup one past this table's end gives zeros."""

    @classmethod
    def of(cls, table):
        return table.view(cls)

    def __getitem__(self, index):
        table = np.asarray(self)
        return np.pad(table, ((0, 1), (0, 0)))[index] if isinstance(index, np.ndarray) else table[index]

    def __array_wrap__(self, array, *_):
        return np.asarray(array)


def shard(values, ranks, place):
    return np.split(np.pad(values.ravel(), (0, -values.size % ranks)), ranks)[place]


def in_order(groups):
    """Return the rows of [row, expert, hidden] arrays in the order in which they were dealt."""
    if len(groups) == 1:
        return list(groups[0].reshape(-1, groups[0].shape[-1]))
    return [row for place in range(len(groups[0])) for group in groups if place < len(group) for row in group[place]]


def undealt(rows, tensors):
    places = np.split(
        np.arange(len(rows)), np.cumsum([each.size // each.shape[-1] for each in tensors[:-1]], dtype=int)
    )
    order = in_order([own.reshape(*each.shape[:-1], 1) for own, each in zip(places, tensors, strict=True)])
    stored = np.array(rows)[np.argsort(np.ravel(order))]
    return [stored[own] for own in places]
