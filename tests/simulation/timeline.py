"""Streams, events and graphs: work runs in any order, and at any time, that CUDA's rules allow."""

from dataclasses import dataclass, field


class Refused(Exception):
    """What the real driver would return an error for, by name."""


@dataclass(eq=False)
class Task:
    run: object
    after: frozenset
    done: bool = False

    def ready(self):
        return all(task.done for task in self.after)


@dataclass(eq=False)
class Graph:
    nodes: list = field(default_factory=list)
    conditions: set = field(default_factory=set)

    def run(self, random):
        pending = list(self.nodes)
        for node in pending:
            node.done = False
        while pending:
            run_one(pending, random)


@dataclass(eq=False)
class Position:
    """A stream or an event: what the next work must follow, and the graph that it is being captured in."""

    last: frozenset = frozenset()
    capture: Graph | None = None


def run_one(pending, random):
    task = random.choice([task for task in pending if task.ready()])
    pending.remove(task)
    task.run()
    task.done = True


def ancestors(tasks):
    found, fresh = set(), set(tasks)
    while fresh:
        found |= fresh
        fresh = {earlier for task in fresh for earlier in task.after} - found
    return found


class Timeline:
    def __init__(self, random):
        self.random, self.pending = random, []
        self._eagerness = random.choice([0, 0.3, 0.9])
        self._set_aside = {}

    def add(self, stream, run):
        task = Task(run, stream.last if stream.capture else frozenset(t for t in stream.last if not t.done))
        (stream.capture.nodes if stream.capture else self.pending).append(task)
        stream.last = frozenset([task])
        while self.pending and self.random.random() < self._eagerness:
            run_one(self.pending, self.random)

    def wait(self, stream, event):
        if event.capture and not stream.capture:
            if event.capture not in {joined.capture for joined in self._set_aside}:
                raise Refused("CAPTURED_EVENT")
            self.begin_capture(stream, event.capture)
        if event.capture is not stream.capture:
            raise Refused("STREAM_CAPTURE_ISOLATION")
        stream.last |= event.last

    def finish(self, position):
        if position.capture:
            raise Refused("STREAM_CAPTURE_UNSUPPORTED")
        while not all(task.done for task in position.last):
            run_one(self.pending, self.random)

    def begin_capture(self, stream, graph):
        if stream.capture:
            raise Refused("ILLEGAL_STATE")
        self._set_aside[stream] = stream.last
        stream.last, stream.capture = frozenset(), graph

    def end_capture(self, stream):
        graph = stream.capture
        joined = ancestors(stream.last) >= set(graph.nodes)
        for member in [member for member in self._set_aside if member.capture is graph]:
            member.last, member.capture = self._set_aside.pop(member), None
        if not joined:
            raise Refused("STREAM_CAPTURE_UNJOINED")
        return graph
