"""The Kernel Hub's benchmark of the WKV operator. The runner compares `out` with what `verify_*` returns."""

import torch
from kernels.benchmark import Benchmark


class Rwkv7Benchmark(Benchmark):
    seed = 0

    def setup(self) -> None:
        self.draw(1, 512, 32)

    def setup_large(self) -> None:
        self.draw(8, 4096, 32)

    def draw(self, batch: int, length: int, heads: int) -> None:
        """Inputs like the model's, scaled so that outputs are below 1, where the runner's absolute tolerance fits."""
        r, k, v, decay, rate = torch.randn(5, batch, length, heads, 64, device=self.device)
        unit = torch.nn.functional.normalize(k, dim=-1)
        inputs = r / 128, -0.6065 * decay.sigmoid(), k, v, -unit, unit * rate.sigmoid()
        self.inputs = [x.bfloat16() for x in inputs]

    def benchmark_base(self) -> None:
        self.out = self.kernel.rwkv7(*self.inputs)

    def verify_base(self) -> torch.Tensor:
        """The recurrence, token by token in FP32."""
        batch, _, heads, size = self.inputs[0].shape
        state, outputs = torch.zeros(batch, heads, size, size, device=self.device), []
        for r, w_log, k, v, a, b in zip(*(x.float().unsqueeze(-1).unbind(1) for x in self.inputs), strict=True):
            state = state * w_log.exp().mT + (state @ a) * b.mT + v * k.mT
            outputs.append((state @ r).squeeze(-1))
        return torch.stack(outputs, dim=1).bfloat16()

    benchmark_large, verify_large = benchmark_base, verify_base
