"""CGKD (thesis algorithms 7 to 9): D-TS on a stream, with the boundaries found by the short-term memory."""

import dataclasses
import math
import time
from collections.abc import Iterable
from typing import Any

import torch

from fastlife.data.images import Images
from fastlife.data.sources import Source, is_stream
from fastlife.methods.dts import Dts
from fastlife.methods.learner import Record, Session, StreamPart
from fastlife.parts import features, rules
from fastlife.parts.memory import WINDOW, Chunk, Memory

LONG_RUN, BURST = 1024, 10.0  # images; the most that the threshold is raised for fewer


class Cgkd(Dts):
    streams = True

    def take(self, source: Source, labels: Any, targets: Source, name: str | None, session: Session) -> Record:
        """Continues the stream. An iterable is read as it is learnt, in constant memory, and may be endless.

        The steps are spread over the images; for an iterable, they are the updates for each half of the memory.
        If learning fails or is interrupted, the chunks that were finished are kept.
        """
        if not is_stream(source) or targets is not None:
            return super().take(source, labels, targets, name, session)
        return self.stream(self.reader.batches(source, labels), name or "stream", None, session)

    def decide(self, images: Images, check: rules.Check) -> tuple[rules.Decision, int | None]:
        """Real streams come in runs, such as one writer's digits. A short run has to differ more to get an expert."""
        if self.config.rule == "frechet":
            threshold = self.config.threshold * min(BURST, max(1.0, LONG_RUN / len(images)))
            check.config = dataclasses.replace(self.config, threshold=threshold)
        return rules.decide(check)

    def run(self, images: Images, session: Session) -> Record:
        self.require_suitable(images)
        batches = (images[start : start + WINDOW] for start in range(session.journal.position, len(images), WINDOW))
        record = self.stream(batches, images.name, len(images), session)
        self.note_learnt(images, len(images))
        return record

    def stream(self, batches: Iterable[Images], name: str, length: int | None, session: Session) -> Record:
        c, position = self.config, session.journal.position

        def describe(images: Images) -> torch.Tensor:
            return features.rows(self.extractor(c.features), images.pixels, self.device)

        waiting = time.perf_counter()
        for chunk in Memory(batches, c.memory, describe, c.threshold if c.rule == "frechet" else None):
            cutting = time.perf_counter() - waiting
            with self.undoing():
                record = self.learn_chunk(chunk, name, position, length, session)
                record["seconds"]["check"] += cutting
            position += len(chunk.images)
            session.journal.commit(position)
            session.emit("chunk", name=name, position=position, length=length, expert=record["expert"])
            waiting = time.perf_counter()
        session.emit("task", **self.tasks[-1])
        return self.tasks[-1]

    def learn_chunk(self, chunk: Chunk, name: str, position: int, length: int | None, session: Session) -> Record:
        c, count = self.config, len(chunk.images)
        record, number = self.admit(dataclasses.replace(chunk.images, name=name), session)
        if position and record["decision"] == "reuse" and record["expert"] == self.tasks[-1]["expert"]:
            self.tasks[-1]["images"] += count  # a steady stream is one record, however long
            self.tasks[-1]["seconds"]["check"] += record["seconds"]["check"]
        else:
            self.tasks.append(record | {"start": position})
        record, domain = self.tasks[-1], self.teacher.domains[number]
        record["end_noticed"] = position + chunk.read

        # Before the stream leaves a domain, its expert gets the updates that it would have had as a task.
        owed = c.steps_for(domain.images + count) - domain.steps if chunk.last and c.schedule else 0
        usual = max(owed, math.ceil(c.updates_per_batch * count / c.batch))
        steps = math.ceil(session.steps * count / (length or c.memory // 2)) if session.steps else usual
        domain.steps += steps
        share = min(1.0, count / min(c.memory // 2, domain.images + count))  # a small chunk is topped up by replay
        lesson = self.lesson(chunk.images, number, session, StreamPart(share, steps, usual))
        self.teach(lesson, "decay" if chunk.last else "steady", record, session)
        if chunk.last:
            self.conclude(record)
        return record
