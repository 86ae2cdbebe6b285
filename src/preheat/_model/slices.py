"""Slices of many tensors, from one fetch."""

from collections.abc import Mapping
from typing import Any

from preheat._frameworks import Target
from preheat._model.checkpoint import Checkpoint
from preheat._model.cut import Cut
from preheat._model.reading import Piece, batches, start
from preheat._model.upload import upload
from preheat._spans import Spans
from preheat._transfer import Layout, Work


def load_slices(
    checkpoint: Checkpoint,
    indexes: Mapping[str, Any],
    target: Target,
    work: Work,
    spare: Mapping[str, Spans],
) -> dict[str, Any]:
    """The slices, by tensor name, from one parallel fetch."""
    homes = checkpoint.homes(work)
    checkpoint.shards.layouts(list({homes[name]: 0 for name in indexes if name in homes}), work)
    cuts: dict[Layout, list[Cut]] = {}
    for name, index in indexes.items():
        layout, info = checkpoint.find(name, work)
        cuts.setdefault(layout, []).append(Cut(info, index))
    target.check(cut.info for some in cuts.values() for cut in some)
    pieces = [
        Piece(layout, Spans(span for cut in some for span in cut.spans))
        for layout, some in cuts.items()
    ]
    work.expect(sum(piece.spans.size for piece in pieces))
    tensors: dict[str, Any] = {}
    try:
        for batch in batches(pieces):
            with start(checkpoint.supply, batch, work, spare=spare) as fetch:
                framework = target.framework()
                wanted = {piece.layout: cuts[piece.layout] for piece in batch}
                if link := framework.link():
                    runs = {it: [r for cut in wanted[it] if (r := cut.run)] for it in wanted}
                    tensors.update(upload(link, fetch, runs, work))
                fetch.wait()
                for layout, some in wanted.items():
                    for cut in some:
                        if cut.info.name not in tensors:
                            tensors[cut.info.name] = cut.make(framework, fetch.mirror(layout))
    except BaseException:
        tensors.clear()  # or the traceback would hold a device's memory through a second try
        raise
    checkpoint.given.update(layout.file.key for layout in cuts)
    return {name: tensors[name] for name in indexes}
