"""A source as a state sees it: at the run's size and, with a backbone, embedded at its own resolution."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fastlife.config import FOR_PHOTOS
from fastlife.data import Images, Reader
from fastlife.data.images import join
from fastlife.data.items import is_used_up
from fastlife.data.sources import Source, name_of
from fastlife.embedding import embed
from fastlife.errors import InputError
from fastlife.learning import require_same_images, require_translation
from fastlife.nn.backbones import Backbone
from fastlife.recognition.tally import Tallied, Tally
from fastlife.runs.reading import ReadingCheckpoint
from fastlife.state import State
from fastlife.training import distributed
from fastlife.training.logs import Callback
from fastlife.training.trainer import Log

SMALL = 64  # pixels a side; small grey images are unlike the photos that a backbone has learnt from
log = logging.getLogger("fastlife")


def embedded(backbone: Backbone, images: Images) -> Images:
    assert images.views is not None
    return dataclasses.replace(images, views=None, features=embed(backbone, images.views))


@dataclasses.dataclass
class Reading:
    state: State
    skip_unreadable: bool = False
    callbacks: Sequence[Callback] = ()

    def reader(self, views: bool = False) -> Reader:
        c, backbone = self.state.config, self.state.backbone
        return Reader(
            c.size, c.channels, c.bits or None, self.skip_unreadable, backbone.side if views and backbone else None
        )

    def batches(
        self, source: Source, labels: Any = None, split: str = "train", optional: bool = False
    ) -> Iterator[Images]:
        """With their features, if there is a backbone."""
        backbone = self.state.backbone
        if isinstance(source, Images) and source.features is not None:
            backbone = None
        for batch in self.reader(views=backbone is not None).batches(source, labels, split, optional):
            yield embedded(backbone, batch) if backbone else batch

    def settle(self, source: Source) -> Source:
        """Chooses the settings that depend on the first task's first images. Returns the source, from its start."""
        state = self.state
        if state.config.backbone != "auto" and FOR_PHOTOS not in state.config.parts:
            return source
        first = source
        if is_used_up(source):
            source = iter(source)
            first = list(itertools.islice(source, 1))
            source = itertools.chain(first, source)
        with _without_warnings():
            images = next(self.reader().batches(first))
        grey = bool((images.pixels == images.pixels[..., :1]).all())
        simple = grey and images.side <= SMALL
        if state.config.backbone == "auto":
            state.use_backbone("none" if simple and state.parts.generative else "small")
            if distributed.rank() == 0:
                reason = ", as the images are small and grey" if state.backbone is None else ""
                log.info("backbone: %s%s", state.config.backbone, reason)
        if FOR_PHOTOS in state.config.parts:
            state.config = state.config.settled(photos=not simple and not state.networks.given)
            state.clear()  # which builds the student again
        return source

    def _shared_batches(self, source: Source, labels: Any) -> Iterator[tuple[Images, bool]]:
        """Each batch, and whether this rank is the one to embed it."""
        given = isinstance(source, Images) and source.features is not None
        count = 0
        for number, batch in enumerate(self.reader(views=not given).batches(source, labels)):
            yield batch, number % distributed.world() == distributed.rank()
            count += len(batch)
            if self.state.backbone:
                Log(batch.name, self.callbacks).emit("read", name=batch.name, images=count)

    def _embedded(self, batch: Images) -> Images:
        assert self.state.backbone is not None
        return batch if batch.features is not None else embedded(self.state.backbone, batch)

    def _whole(self, source: Source, labels: Any, name: str) -> Images:
        """The features of other ranks' batches are zero until `shared`."""
        backbone = self.state.backbone
        if backbone is None:
            return join((batch for batch, _ in self._shared_batches(source, labels)), name)
        width = backbone.embed(torch.zeros(1, 3, backbone.side, backbone.side)).shape[1]
        return join(
            (
                self._embedded(batch)
                if mine
                else dataclasses.replace(batch, features=np.zeros((len(batch), width), "f"))
                for batch, mine in self._shared_batches(source, labels)
            ),
            name,
        )

    def _tallied(self, source: Source, labels: Any, name: str, checkpoint: ReadingCheckpoint | None) -> Tallied:
        """A checkpoint holds the sums of the first images, and counts only if those images are the same."""
        saved = checkpoint.load() if checkpoint else None
        tally, hashes, seen, count = Tally(), [], hashlib.sha256(repr(self.state.config.flat()).encode()), 0
        for batch, mine in self._shared_batches(source, labels):
            hashes.append(Images(np.frombuffer(b"".join(batch.digests), np.uint8).reshape(-1, 1, 1, 32), batch.labels))
            seen.update(batch.fingerprint(ordered=True).encode())
            count += len(batch)
            if saved and count >= saved.count:
                if seen.hexdigest() != saved.digest:
                    break
                log.info("resuming %s at image %d", name, count)
                tally, saved = Tally.restored(saved.description, saved.tensors), None
            elif not saved:
                if mine:
                    tally.add(self._embedded(batch))
                if checkpoint and time.monotonic() >= checkpoint.due:
                    checkpoint.save(count, seen.hexdigest(), *tally.saved())
        if saved and checkpoint:
            checkpoint.discard()
            if is_used_up(source):
                raise InputError(f"{name} is not the stream that was interrupted, which is now dropped; run this again")
            return self._tallied(source, labels, name, checkpoint)
        whole = join(hashes)
        return Tallied(whole.pixels, whole.labels, name=name, tally=tally)

    def task(
        self,
        source: Source,
        labels: Any = None,
        targets: Source = None,
        name: str | None = None,
        checkpoint: ReadingCheckpoint | None = None,
    ) -> Images:
        """This rank's reading of a task. It needs no other rank, and `shared` completes it."""
        name = name or name_of(source)
        require_translation(self.state, targets is not None)
        source = self.settle(source)
        if not self.state.parts.generative:
            return self._tallied(source, labels, name, checkpoint)
        if targets is None:
            return self._whole(source, labels, name)
        return self.reader().paired(self._whole(source, labels, name), source, targets)


def shared(images: Images) -> Images:
    """With the features that every rank has embedded."""
    if distributed.world() == 1:
        return images
    require_same_images(images)
    if isinstance(images, Tallied):
        tally = Tally()
        for own in distributed.gather(images.tally):
            tally.absorb(own)
        return dataclasses.replace(images, tally=tally)
    if images.features is None:
        return images
    return dataclasses.replace(images, features=np.sum(distributed.gather(images.features), 0))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """They come again when the source is read in earnest."""

    def none(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(none)
    try:
        yield
    finally:
        log.removeFilter(none)
