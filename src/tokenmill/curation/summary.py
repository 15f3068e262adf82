"""A curation's funnel, its largest clusters and the benchmark items found, as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from tokenmill.core.text import excerpt, printable
from tokenmill.curation.store import MANIFEST, CurationManifest

_ITEMS_SHOWN = 10
_ADVICE = {
    "reading": "Check --json-keys and the format",
    "--where": "Check its values",
    "duplicates": "Check that no input is given twice",
}


def summary_of(manifest: CurationManifest) -> Iterator[str]:
    kept, *taken = manifest.funnel
    documents = sum(row.documents for row in manifest.funnel)
    size = sum(row.bytes for row in manifest.funnel)

    def line(step: str, reason: str, count: int, its_size: int) -> str:
        of_documents = f"{count:>11,} {count / max(documents, 1):>6.1%}"
        of_bytes = f"{its_size:>15,} {its_size / max(size, 1):>6.1%}"
        return f"{step:<18} {reason:<29} {of_documents} {of_bytes}"

    yield from manifest.scan.notes
    yield f"{'Step':<18} {'Reason':<29} {'Documents':>11} {'':>6} {'Bytes':>15}"
    yield line("read", "", documents, size)
    left, warnings = documents, []
    for step, group in groupby(taken, lambda row: row.step):
        rows = [row for row in group if row.documents]
        for row in rows:
            yield line(step, row.reason, row.documents, row.bytes)
        if not rows and step != "reading":
            yield line(step, "", 0, 0)
        if 2 * (count := sum(row.documents for row in rows)) > left:
            advice = _ADVICE.get(step, "See some with `tokenmill why`")
            warnings.append(
                f"The step {step} took more than half of the documents that reached it "
                f"({count:,} of {left:,}). {advice}."
            )
        left -= count
    yield line("kept", "", kept.documents, kept.bytes)
    if manifest.cleaned_bytes != kept.bytes:
        yield line("kept", "after C4's cleaning", kept.documents, manifest.cleaned_bytes)
    if manifest.clusters:
        yield "The largest clusters of duplicates, by the copy that stays:"
    for cluster in manifest.clusters:
        copies = _counted(cluster.copies, "copy", "copies")
        yield f"  {printable(cluster.path)}:{cluster.line}: {copies} dropped"
    if items := manifest.items:
        yield f"{_counted(len(items), 'benchmark item', 'benchmark items')} found:"
    for item in sorted(items, key=lambda item: -item.documents)[:_ITEMS_SHOWN]:
        holders = _counted(item.documents, "document", "documents")
        yield f"  {printable(item.path)}:{item.line} in {holders}: {excerpt(item.text)}"
    if len(items) > _ITEMS_SHOWN:
        yield f"  and {len(items) - _ITEMS_SHOWN:,} more, which {MANIFEST} lists."
    for warning in *warnings, *manifest.warnings:
        yield f"Warning: {printable(warning)}"


def _counted(count: int, one: str, more: str) -> str:
    return f"{count:,} {one if count == 1 else more}"
