"""Short ways to make executions and to bring them to a status."""

import asyncio

from goalagent import Block, Decision, HandlerRef, Handlers, Limits, Park, Target, Wait, WorkResult

WORKER, CONTROLLER, TARGET = HandlerRef("worker", "v1"), HandlerRef("controller", "v1"), Target("test", "one")


async def create(engine, id="goal", **options):
    return await engine.create(id=id, target=TARGET, worker=WORKER, controller=CONTROLLER, **options)


def answering(*answers):
    """A handler that returns or raises each answer in turn, repeats the last, and keeps its `requests`."""

    async def handler(request):
        handler.requests.append(request)
        answer = answers[min(len(handler.requests), len(answers)) - 1]
        if isinstance(answer, BaseException):
            raise answer
        return answer

    handler.requests = []
    return handler


def handlers(work=WorkResult("done"), decide=Decision("complete", "proven")):  # noqa: B008 (both are frozen)
    """Each is a function, or the one answer to give."""
    work, decide = (each if callable(each) else answering(each) for each in (work, decide))
    return Handlers(WORKER, work, CONTROLLER, decide)


async def advance(engine, id="goal", **answers):
    return await engine.advance(id, (await engine.get(id)).revision, handlers(**answers))


class Held:
    """A handler that runs until released. A `stubborn` one outlasts a request to stop, and then gives its answer."""

    def __init__(self, answer=None, *, stubborn=False):
        self.answer, self.stubborn = answer, stubborn
        self.started, self.released, self.asked_to_stop = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self, request):
        self.request = request
        self.started.set()
        while not self.released.is_set():
            try:
                await self.released.wait()
            except asyncio.CancelledError:
                self.asked_to_stop.set()
                if not self.stubborn:
                    raise
        return self.answer

    async def start(self, engine, id="goal", phase="work", **answers):
        self.task = asyncio.create_task(advance(engine, id, **{phase: self}, **answers))
        await self.started.wait()
        return self

    async def finish(self):
        self.released.set()
        return await self.task


async def bring_to(engine, status, id="goal"):
    """Create an execution in this status. Returns its running handler, if it has one."""
    await create(engine, id, limits=Limits(max_attempts=5))
    held = None
    if status in ("running", "pause_requested", "cancel_requested"):
        held = await Held(WorkResult(), stubborn=True).start(engine, id)
    work = {
        "waiting": Park("later", wait=Wait(engine.clock(), "go")),
        "blocked": Park("stuck", block=Block("question")),
        "limited": Park("no budget"),
        "interrupted": RuntimeError("broken"),
        "completed": WorkResult(),
    }
    if status in work:
        await advance(engine, id, work=work[status])
    elif status.startswith("pause"):
        await engine.pause(id)
    elif status.startswith("cancel"):
        await engine.cancel(id)
    elif status == "failed":
        await engine.fail(id, "given up")
    assert (await engine.get(id)).status == status
    return held
