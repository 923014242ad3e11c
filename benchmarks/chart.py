"""Draws the README's chart from the decoding table in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import EngFormatter

DOCS = Path(__file__).parent.parent / "docs"
SIZES = ("0.1B", "1.5B", "7.2B")

lines = (DOCS / "performance.md").read_text(encoding="utf-8").partition("## Prefill")[0].splitlines()
rows = [cells for line in lines if len(cells := line.strip("| ").split(" | ")) == 8 and cells[0] in SIZES]
figure, panels = plt.subplots(1, len(SIZES), figsize=(9, 3.4), layout="constrained")
for size, panel in zip(SIZES, panels, strict=True):
    table = [[float(cell.strip("%").replace(",", "")) for cell in row[1:]] for row in rows if row[0] == size]
    batches, _, ours, _, shares, peer, peer_fp16 = zip(*table, strict=True)
    limit = [100 * rate / share for rate, share in zip(ours, shares, strict=True)]
    panel.loglog(batches, limit, ":", color="black", label="memory-bandwidth limit")
    panel.loglog(batches, ours, "o-", color="tab:blue", label="rwkv7, generate()")
    for times, style, label in [(peer, "s-", "Albatross"), (peer_fp16, "--", "Albatross, fp16 state")]:
        rates = [1e3 * batch / time for batch, time in zip(batches, times, strict=True)]
        panel.loglog(batches, rates, style, color="tab:orange", label=label, markersize=4)
    panel.set(title=size, xlabel="batch", xticks=batches, xticklabels=[f"{batch:.0f}" for batch in batches])
    panel.yaxis.set_major_formatter(EngFormatter(sep=""))
    panel.minorticks_off()
panels[0].set_ylabel("tokens a second, H100")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig(DOCS / "decoding.png", dpi=110)
