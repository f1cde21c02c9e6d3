"""The program behind torch.json.gz and the SQLite exports here. Each call's shape is known, whatever a trace says.

python record.py torch OUT.json.gz          under the PyTorch profiler
nsys profile -t cuda,nvtx --capture-range=cudaProfilerApi --capture-range-end=stop [--cuda-graph-trace=node] \
    python record.py nvtx                   under Nsight Systems
"""

import sys

import torch
from torch.nn import functional
from torch.profiler import record_function


def tensor(*shape, dtype=torch.float16):
    return torch.randn(*shape, device="cuda").to(dtype)


first, second = (torch.nn.Linear(*sizes, device="cuda", dtype=torch.bfloat16) for sizes in ((256, 1024), (1024, 1001)))
norm = torch.nn.LayerNorm(256, device="cuda", dtype=torch.bfloat16)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=1e-3)
tokens = tensor(4, 96, 256, dtype=torch.bfloat16)
q, keys, scores = tensor(12, 80, 64), tensor(12, 112, 64), tensor(12, 80, 112)
x, w, bias, wide = tensor(200, 512), tensor(512, 768), tensor(768), tensor(200, 515)
x32, w32 = tensor(300, 400, dtype=torch.float32), tensor(400, 500, dtype=torch.float32)
x8, w8 = tensor(128, 512, dtype=torch.float8_e4m3fn), tensor(2048, 512, dtype=torch.float8_e4m3fn)
scale = torch.ones((), device="cuda")
image, filters = tensor(2, 16, 32, 32), tensor(32, 16, 3, 3)


def train():
    optimizer.zero_grad()
    with record_function("model"):
        loss = second(functional.gelu(first(norm(tokens)))).sum()
    loss.backward()
    optimizer.step()


def others():
    with record_function("batched"):
        torch.bmm(q, keys.transpose(1, 2))
        torch.baddbmm(scores, q, keys.transpose(1, 2))
    with record_function("unfused"):
        torch.relu(torch.mm(x, w) + bias)
    with record_function("view"):
        torch.mm(wide[:, :512], w)
    with record_function("single"):
        for is_allowed in (False, True):
            torch.backends.cuda.matmul.allow_tf32 = is_allowed
            torch.mm(x32, w32)
    with record_function("scaled"):
        torch._scaled_mm(x8, w8.t(), scale, scale, out_dtype=torch.bfloat16)
    with record_function("not GEMMs"):
        functional.scaled_dot_product_attention(q[None], keys[None], keys[None])
        functional.conv2d(image, filters)
        torch.cat([x, x])


def program():
    for _ in range(2):
        train()
    others()
    graph = torch.cuda.CUDAGraph()
    with record_function("capture"), torch.cuda.graph(graph):
        torch.tanh(torch.mm(x[:56], w))
    with record_function("replays"):
        for _ in range(3):
            graph.replay()
    torch.cuda.synchronize()


program()
if sys.argv[1] == "torch":
    with torch.profiler.profile(record_shapes=True) as profiler:
        program()
    profiler.export_chrome_trace(sys.argv[2])
elif sys.argv[1] == "nvtx":
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(record_shapes=True):
        program()
