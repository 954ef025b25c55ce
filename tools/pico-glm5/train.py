"""Trains pico-glm5 and saves its weights under the Hugging Face names.

usage: train.py DATA_DIR OUT_DIR DENSE_SECONDS SPARSE_SECONDS
DATA_DIR holds prose.txt (paragraphs split by blank lines) and tokenizer.json.
Attention is dense on short rows first, then sparse on long ones; throughout, the indexer learns
to imitate the attention weights, as in the DeepSeek-V3.2 report.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from tasks import Tasks

HIDDEN, HEADS, Q_LORA, KV_LORA, NOPE, ROPE, V = 256, 8, 256, 512, 96, 64, 128
INDEX_HEADS, INDEX_DIM, TOP_K = 8, 128, 256
LAYERS, DENSE_FFN, EXPERTS, USED, EXPERT_FFN, ROUTED_SCALE = 4, 768, 8, 2, 256, 2.5
VOCAB, THETA, CONTEXT = 2048, 1e6, 2048
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
Angles = tuple[Tensor, Tensor]  # Cosines and sines.


def linear(inputs: int, outputs: int, std: float | None = None) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std or inputs**-0.5)
    return layer


class Norm(nn.RMSNorm):
    def __init__(self, size: int) -> None:
        super().__init__(size, 1e-5)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """Interleaved RoPE on x of shape [batch, heads, tokens, ROPE]."""
    cos, sin = angles
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1).to(x.dtype)


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq_b, self.wk = linear(Q_LORA, INDEX_HEADS * INDEX_DIM), linear(HIDDEN, INDEX_DIM)
        self.k_norm, self.weights_proj = nn.LayerNorm(INDEX_DIM, eps=1e-6), linear(HIDDEN, INDEX_HEADS)

    def forward(self, x: Tensor, q_latent: Tensor, angles: Angles) -> Tensor:
        q = self.wq_b(q_latent).unflatten(-1, (INDEX_HEADS, INDEX_DIM)).transpose(1, 2)
        k = self.k_norm(self.wk(x).float())[:, None].to(q.dtype)
        q, k = (torch.cat([rotate(t[..., :ROPE], angles), t[..., ROPE:]], -1) for t in (q, k))
        weights = self.weights_proj(x).transpose(1, 2)[..., None] * (INDEX_HEADS * INDEX_DIM) ** -0.5
        return ((q @ k.mT).relu() * weights).sum(1, dtype=torch.float32)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_a_proj, self.q_a_layernorm = linear(HIDDEN, Q_LORA), Norm(Q_LORA)
        self.q_b_proj = linear(Q_LORA, HEADS * (NOPE + ROPE))
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = linear(HIDDEN, KV_LORA + ROPE), Norm(KV_LORA)
        self.kv_b_proj, self.o_proj = linear(KV_LORA, HEADS * (NOPE + V)), linear(HEADS * V, HIDDEN, 0.005)
        self.indexer = Indexer()

    def forward(self, x: Tensor, angles: Angles, visible: Tensor, sparse: bool) -> tuple[Tensor, Tensor]:
        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(q_latent).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([KV_LORA, ROPE], -1)
        k, v = (
            self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (HEADS, -1)).transpose(1, 2).split([NOPE, V], -1)
        )
        q = torch.cat([q[..., :NOPE], rotate(q[..., NOPE:], angles)], -1)
        k = torch.cat([k, rotate(k_rope[:, None], angles).expand(-1, HEADS, -1, -1)], -1)

        rows = max(1, len(x) // 8)
        with torch.no_grad():
            logits = (q[:rows] @ k[:rows].mT).float() * (NOPE + ROPE) ** -0.5
            target = logits.masked_fill(~visible[:rows, None], -1e9).softmax(-1).mean(1)
        scores = self.indexer(x[:rows].detach(), q_latent[:rows].detach(), angles).masked_fill(~visible[:rows], -1e9)
        imitation = (torch.xlogy(target, target) - target * scores.log_softmax(-1)).sum(-1).mean()

        if sparse:
            with torch.no_grad():
                chosen = self.indexer(x, q_latent, angles).masked_fill(~visible, -1e9).topk(TOP_K, sorted=False).indices
                visible = visible & torch.zeros_like(visible).scatter_(-1, chosen, True)
        out = F.scaled_dot_product_attention(q, k, v, visible[:, None])
        return self.o_proj(out.transpose(1, 2).flatten(2)), imitation


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            linear(HIDDEN, width),
            linear(HIDDEN, width),
            linear(width, HIDDEN, 0.005),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * EXPERT_FFN, HIDDEN) * HIDDEN**-0.5)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, HIDDEN, EXPERT_FFN) * 0.005)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        gate, up = F.linear(x, self.gate_up_proj.flatten(0, 1)).unflatten(-1, (EXPERTS, -1)).chunk(2, -1)
        hidden = F.silu(gate) * up * weights[..., None].to(up.dtype)
        return F.linear(hidden.flatten(-2), self.down_proj.transpose(0, 1).flatten(1))


class MoE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.experts, self.shared_experts = linear(HIDDEN, EXPERTS, 0.02), Experts(), MLP(EXPERT_FFN)
        self.gate.register_buffer("e_score_correction_bias", torch.zeros(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        scores, bias = self.gate(x).float().sigmoid(), self.gate.e_score_correction_bias
        chosen = torch.zeros_like(scores).scatter_(-1, (scores + bias).topk(USED).indices, 1.0)
        with torch.no_grad():
            bias += 5e-4 * (USED / EXPERTS - chosen.mean((0, 1))).sign()
        weights = scores * chosen
        return self.experts(x, weights / (weights.sum(-1, keepdim=True) + 1e-20) * ROUTED_SCALE) + self.shared_experts(
            x
        )


class Layer(nn.Module):
    def __init__(self, dense: bool) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(HIDDEN), Attention()
        self.post_attention_layernorm, self.mlp = Norm(HIDDEN), MLP(DENSE_FFN) if dense else MoE()

    def forward(self, x: Tensor, angles: Angles, visible: Tensor, sparse: bool) -> tuple[Tensor, Tensor]:
        attended, imitation = self.self_attn(self.input_layernorm(x), angles, visible, sparse)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), imitation


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.norm, self.lm_head = (
            nn.Embedding(VOCAB, HIDDEN),
            Norm(HIDDEN),
            linear(HIDDEN, VOCAB, 0.01),
        )
        self.layers = nn.ModuleList(Layer(dense=i == 0) for i in range(LAYERS + 1))
        mtp = self.layers[LAYERS]
        mtp.enorm, mtp.hnorm, mtp.eh_proj = Norm(HIDDEN), Norm(HIDDEN), linear(2 * HIDDEN, HIDDEN)
        mtp.shared_head = nn.ModuleDict({"norm": Norm(HIDDEN)})

    def forward(self, tokens: Tensor, labels: Tensor, documents: Tensor, sparse: bool) -> tuple[Tensor, Tensor, Tensor]:
        """tokens and labels are two longer than the row: the MTP layer looks one token further."""
        size = tokens.shape[1] - 2
        phase = torch.arange(size, device=DEVICE)[:, None] * THETA ** -(torch.arange(0, ROPE, 2, device=DEVICE) / ROPE)
        context = (phase.cos(), phase.sin()), (documents[:, :size, None] == documents[:, None, :size]).tril(), sparse
        x, imitation = self.embed_tokens(tokens[:, :size]), 0
        for layer in self.layers[:LAYERS]:
            x, loss = layer(x, *context)
            imitation += loss
        x, mtp = self.norm(x), self.layers[LAYERS]
        ahead = mtp.eh_proj(torch.cat([mtp.enorm(self.embed_tokens(tokens[:, 1:-1])), mtp.hnorm(x)], -1))
        ahead, loss = mtp(ahead.float(), *context)
        main, draft = (
            F.cross_entropy(self.lm_head(h).flatten(0, 1).float(), y.flatten())
            for h, y in ((x, labels[:, 1:-1]), (mtp.shared_head.norm(ahead), labels[:, 2:]))
        )
        return main, draft, (imitation + loss) / (LAYERS + 1)


class Rows(torch.utils.data.IterableDataset):
    """Documents packed into rows, each document visible only to itself."""

    def __init__(self, data: Path, size: int, mix: list[float]) -> None:
        self.data, self.size, self.mix = data, size + 2, mix

    def __iter__(self) -> Iterator[Tensor]:
        tokenizer = Tokenizer.from_file(str(self.data / "tokenizer.json"))
        seed = self.size * 100 + torch.utils.data.get_worker_info().id
        tasks = Tasks((self.data / "prose.txt").read_text().split("\n\n"), seed, int(self.size * 2.9) - 250)
        kinds = [tasks.book, tasks.haystack, tasks.chat, tasks.tool_chat, tasks.completion]
        while True:
            tokens: list[int] = []
            labels: list[int] = []
            documents: list[int] = []
            while len(tokens) < self.size:
                kind = tasks.r.choices(kinds, self.mix)[0]
                if self.size > 1024 and not tokens:
                    kind = tasks.r.choice([tasks.haystack, tasks.haystack, tasks.book])
                start = len(tokens)
                for text, learn in kind():
                    ids = tokenizer.encode(text, add_special_tokens=False).ids
                    tokens += ids
                    labels += ids if learn else [-100] * len(ids)
                labels[start] = -100
                documents += [start] * (len(tokens) - start)
            yield torch.tensor([tokens[: self.size], labels[: self.size], documents[: self.size]])


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates; matrices of one shape are stepped together."""

    def __init__(self, params: list[Tensor], lr: float) -> None:
        shapes = sorted({p.shape for p in params})
        super().__init__([{"params": [p for p in params if p.shape == s]} for s in shapes], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            grad = torch.stack([p.grad for p in group["params"]])
            momentum = group.setdefault("momentum", torch.zeros_like(grad)).lerp_(grad, 0.05)
            x = grad.lerp(momentum, 0.95).to(torch.bfloat16 if GPU else torch.float32)
            tall = x.shape[-2] > x.shape[-1]
            x = x.mT if tall else x
            x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
            for _ in range(5):
                gram = x @ x.mT
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            x = (x.mT if tall else x).float() * max(1, grad.shape[-2] / grad.shape[-1]) ** 0.5
            torch._foreach_mul_(group["params"], 1 - 0.05 * group["lr"])
            torch._foreach_add_(group["params"], x.unbind(), alpha=-group["lr"])


def save(model: Model, out: Path) -> None:
    weights = {
        (name if name.startswith("lm_head") else "model." + name): value.to("cpu", torch.bfloat16)
        for name, value in model.state_dict().items()
    }
    names = list(weights)
    for part in range(4):
        save_file(
            {name: weights[name] for name in names[part * len(names) // 4 : (part + 1) * len(names) // 4]},
            out / f"weights{part}.safetensors",
        )


def main(data: Path, out: Path, dense_seconds: float, sparse_seconds: float) -> None:
    torch.manual_seed(0)
    model = Model().to(DEVICE)
    is_matrix = {p: p.ndim > 1 and min(p.shape[-2:]) > EXPERTS and VOCAB not in p.shape for p in model.parameters()}
    optimizers = [
        Muon([p for p in is_matrix if is_matrix[p]], 0.012),
        torch.optim.AdamW([p for p in is_matrix if not is_matrix[p]], 3e-3, (0.9, 0.98), weight_decay=0.01, fused=GPU),
    ]
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    print(f"{sum(p.numel() for p in is_matrix) / 1e6:.1f}M parameters")
    total, step, start = dense_seconds + sparse_seconds, 0, time.time()
    for size, mix, until in ((512, [1.0, 0.6, 6, 1.2, 1], dense_seconds), (CONTEXT, [0.1, 0.2, 6, 1.2, 1], total)):
        batch = (32768 if GPU else CONTEXT) // size
        for rows in torch.utils.data.DataLoader(Rows(data, size, mix), batch, num_workers=6 if GPU else 1):
            elapsed = time.time() - start
            if elapsed > until:
                break
            for group, peak in peaks:
                group["lr"] = peak * min((step + 1) / 100, 1, 0.02 + (1 - elapsed / total) / 0.6)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
                losses = model(*rows.to(DEVICE).unbind(1), size > 512)
            (losses[0] + 0.3 * losses[1] + 0.1 * losses[2]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
            if step % 200 == 0:
                print(
                    f"step {step} {elapsed:.0f}s row {size} loss, draft, indexer:",
                    *(f"{x.item():.3f}" for x in losses),
                    flush=True,
                )
            step += 1
        save(model, out)
    print(step, "steps")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]))
