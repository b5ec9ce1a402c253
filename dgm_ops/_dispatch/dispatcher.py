"""Find a call's plan in the cache, or make it, and run it."""

import functools
from typing import Any

import torch

from .. import _compat
from ..kernels.runtime import device
from ..kernels.runtime.builder import Builder
from ..kernels.runtime.notice import KernelError, TritonError
from ..kernels.runtime.program import Program, Ref
from . import backends, checkpoints, executors, journal, python_executor, tuned
from .cache import plans, remember
from .choice import choose
from .derivatives import Gradient, tracked
from .executors import Executor
from .plan import Choice, Differentiable, Op, OpRoute, Plan, Results, Route, Run, Tensors
from .reasons import Reason, Why
from .traced_steps import TracedSteps

_is_compiling = torch.compiler.is_dynamo_compiling


def _key(subject: Op | Route, tensors: Tensors) -> tuple[Any, Executor]:
    """Return the key of a call's plan, or None if no kernel can read these tensors, and the executor to run it."""
    executor = executors.current()
    signature = executor.signature(tensors)
    if signature is None and executor is not python_executor:
        executor, signature = python_executor, python_executor.signature(tensors)
    if signature is None or _compat.forward_ad_is_active():
        return None, executor
    state = (
        backends.allowed,
        tuned.trial,
        device.cpu_stand_in,
        device.may_cooperate(),
        _compat.count_function_modes() > 0 and _compat.function_mode_is_active(),
    )
    return (type(subject), subject, signature, state), executor


def _remembered(key: Any, plan: Plan) -> Plan:
    return plan if key is None else remember(key, plan)


def call(op: Op, *tensors: Any) -> Any:
    """Run an op on its route, and return the tuple of its outputs."""
    if _is_compiling():
        from . import dynamo  # Dynamo runs an import for real, which registers what it must not trace.

        choice = choose(op, tensors)
        return _on_torch(op, choice, *tensors) if choice.route is None else dynamo.run_route(choice.route, tensors)
    listener = journal.listener
    if listener is not None and listener.previews:
        return listener.run_op(op, Plan(choose(op, tensors), None, op.reference), tensors)
    key, executor = _key(op, tensors)
    plan = plans.get(key) or _remembered(key, _plan_op(op, tensors, executor))
    if listener is not None:
        return listener.run_op(op, plan, tensors)
    if _compat.top_saved_tensors_hooks(True) and (choice := checkpoints.pinned(op, plan.choice)) != plan.choice:
        return op.reference(*tensors) if choice.route is None else run_route(choice.route, *tensors)
    return plan.run(*tensors)


def _on_torch(op: Op, choice: Choice, *tensors: Any) -> Any:
    backends.require_torch(op.name, choice.reasons)
    return op.reference(*tensors)


def _plan_op(op: Op, tensors: Tensors, executor: Executor, failures: tuple[KernelError, ...] = ()) -> Plan:
    """Choose the route and compile its kernels. A failure has launched nothing, so the next route can take over."""
    with _compat.without_dispatch_modes():  # The rules reckon on meta tensors.
        choice = choose(op, tensors, next((str(one) for one in failures if isinstance(one, TritonError)), None))
    route = choice.route
    if route is None:
        return Plan(choice, None, functools.partial(_on_torch, op, choice))
    if hasattr(route, "run_in_stages"):
        return Plan(choice, None, route.run_in_stages)
    training = tracked(tensors)
    try:
        with _compat.without_dispatch_modes(), torch.no_grad():
            inputs = route.prepare(*tensors)
        program = _write(route, inputs, training)
    except KernelError as error:  # A CUDA build that fails is an obstacle from then on.
        # `tune` must not time another route in its place.
        if type(error) in map(type, failures) or (tuned.trial and tuned.trial.route):
            raise
        return _plan_op(op, tensors, executor, (*failures, error))
    if _compat.count_dispatch_modes() or any(a is not b for a, b in zip(inputs, tensors, strict=True)):
        return Plan(choice, program, functools.partial(run_route, route))
    return Plan(choice, program, _load(route, program, training, executor))


def _write(route: Route, tensors: Tensors, training: bool) -> Program:
    """Write and compile the route's program. Raises KernelError."""
    places = {tensor.device for tensor in tensors if tensor is not None}
    if len(places) > 1:
        raise RuntimeError(f"{route.name} needs its tensors on one device, got {sorted(map(str, places))}")
    gpu = device.gpu_at(places.pop())
    if gpu.ordinal >= 0:
        executors.start_building()
    with _compat.without_dispatch_modes():
        steps = Builder(gpu, tensors)
        outputs, saved = route.forward(steps, training, *steps.inputs)
        return steps.finish(outputs, saved if training else ())


class _Saved(tuple[Ref | None, ...]):
    """What one plan saves. It is a part of its backward's key, and quicker to look up by identity."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _load(route: Any, program: Program, training: bool, executor: Executor) -> Run:
    return executor.load(
        route, program, functools.partial(_backward, route, _Saved(program.saved)) if training else None
    )


def runner(route: Route, tensors: Tensors) -> Run:
    """Return the function that runs a route on these inputs, whoever is watching. Raises KernelError."""
    key, executor = _key(route, tensors)
    plan = plans.get(key)
    if plan is None:
        training = tracked(tensors[: route.differentiable])
        program = _write(route, tensors, training)
        plan = _remembered(key, Plan(Choice(route.name, route), program, _load(route, program, training, executor)))
    return plan.run


def run_route(route: OpRoute, *tensors: Any) -> tuple[Any, ...]:
    """Run a route on its op's inputs."""
    if hasattr(route, "run_in_stages"):
        return route.run_in_stages(*tensors)
    inputs = tuple(route.prepare(*tensors))
    return _run_traced(route, *inputs) if _compat.count_dispatch_modes() else runner(route, inputs)(*inputs)


def _run_traced(route: Any, *tensors: Any) -> tuple[Any, ...]:
    """Run a route as `torch.library` ops and ATen's, for a tracer or a dispatch mode to see."""
    steps = TracedSteps(tensors)
    if not tracked(tensors[: route.differentiable]):
        return tuple(steps.run(route, False, tensors).outputs)

    def forward(inputs: Tensors) -> tuple[Results, Any]:
        results = steps.run(route, True, inputs)
        return results, functools.partial(_backward, route, (None,) * len(results.saved))

    return python_executor.record(forward, route, *tensors)


def _backward(route: Differentiable, saved: tuple[Ref | None, ...], needs: tuple[bool, ...], tensors: Tensors) -> Run:
    """Return the function that takes the saved tensors and the outputs' gradients to the inputs' gradients."""
    gradient = Gradient(route, needs, saved, len(tensors))
    key, _ = _key(gradient, tensors)
    if plan := plans.get(key):
        return plan.run
    if not any(needs) or all(grad is None for grad in tensors[len(saved) :]):
        return lambda *_: (None,) * len(needs)
    if tracked(tensors) and not route.has_double_backward(needs):
        return gradient.reference
    if _compat.count_dispatch_modes():
        run: Run = functools.partial(_run_traced, gradient._replace(saved=(None,) * len(saved)))
        return functools.partial(_or_by_reference, run, gradient)
    if key is None:  # The gradients are batched, lazy or dual.
        return gradient.reference
    try:
        return runner(gradient, tensors)
    except KernelError as error:
        choice = Choice("torch", None, (_reason_of(error),))
        return remember(key, Plan(choice, None, functools.partial(_on_torch, gradient, choice))).run  # type: ignore[arg-type]


def _reason_of(error: KernelError) -> Reason:
    return Reason(Why.TRITON_FAILED if isinstance(error, TritonError) else Why.CUDA_FAILED, (str(error),))


def _or_by_reference(run: Run, gradient: Gradient, *tensors: Any) -> tuple[Any, ...]:
    """Run a traced backward, or the reference if a kernel fails to compile.

    Under a dispatch mode each op finds its own plan as it runs, and only then can fail to compile.
    """
    try:
        return run(*tensors)
    except KernelError as error:
        backends.require_torch(gradient.name, [_reason_of(error)])
    return gradient.reference(*tensors)
