"""A function of one replicate as machine code for this processor, with a replicate in each lane.

The compiler is the LLVM that llvmlite brings. Traced code has XLA call the result, and other code
calls it directly, since XLA would take longer to be set going than a small solve takes.
"""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef

from jaxsim.backend import jaxprs
from jaxsim.backend.cache import kept
from jaxsim.backend.kernels import dump
from jaxsim.backend.lanes import CACHE_LINE, LaneKernel, as_lanes
from jaxsim.backend.packing import Packing, Row, packed, rows_of
from jaxsim.backend.statements import ThreadCode
from jaxsim.backend.writer import Unrolling
from jaxsim.model.values import Array

Returned = TypeVar("Returned")
MOST_AT_ONCE, _ALL = 256, 2**62  # replicates of one call: with a state, and without
# A loop over vectors is about as fast as its unrolled form, and compiles far sooner.
_UNROLLING = Unrolling(longest=8, most=16, choices=2, values=400_000)

# A handler of XLA's foreign function interface, whose layouts are those of xla/ffi/api/c_api.h.
# The first argument says which replicates to run, and `run` fills the lanes with those. XLA also
# calls the handler once to ask for its version.
_HANDLER = """
%list = type {{i64, ptr, i64, ptr, ptr}}
%frame = type {{i64, ptr, ptr, ptr, i32, %list, %list}}
%extension = type {{i64, i32, ptr, ptr}}
%metadata = type {{i64, {{i64, ptr, i32, i32}}, i32}}
%buffer = type {{i64, ptr, i32, ptr, i64, ptr}}

define ptr @handler(ptr %call) #0 {{
entry:
  %addresses = alloca ptr, i64 {buffers}
  %frame = load %frame, ptr %call
  %asked = extractvalue %frame %frame, 1
  %plain = icmp eq ptr %asked, null
  br i1 %plain, label %gather, label %question
question:
  %extension = load %extension, ptr %asked
  %kind = extractvalue %extension %extension, 1
  %for_version = icmp eq i32 %kind, 1
  br i1 %for_version, label %version, label %gather
version:
  %metadata = extractvalue %extension %extension, 3
  %major = getelementptr %metadata, ptr %metadata, i32 0, i32 1, i32 2
  store [3 x i32] [i32 0, i32 3, i32 0], ptr %major  ; 0.3, and then no traits
  ret ptr null
gather:
  %i = phi i64 [0, %entry], [0, %question], [%following, %gather]
  %given = extractvalue %frame %frame, 5, 2
  %arguments = extractvalue %frame %frame, 5, 4
  %results = extractvalue %frame %frame, 6, 4
  %is_argument = icmp slt i64 %i, %given
  %beyond = sub i64 %i, %given
  %list = select i1 %is_argument, ptr %arguments, ptr %results
  %number = select i1 %is_argument, i64 %i, i64 %beyond
  %slot = getelementptr ptr, ptr %list, i64 %number
  %buffer = load ptr, ptr %slot
  %field = getelementptr %buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %field
  %own = getelementptr ptr, ptr %addresses, i64 %i
  store ptr %data, ptr %own
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, {buffers}
  br i1 %more, label %gather, label %run
run:
  %first = load ptr, ptr %arguments
  %whole = load %buffer, ptr %first
  %shape = extractvalue %buffer %whole, 5
  %stop = load i64, ptr %shape
  call void @run(ptr %addresses, i64 0, i64 %stop)
  ret ptr null
}}

define void @run(ptr %addresses, i64 %start, i64 %stop) #0 {{
entry:
  %rows = alloca <{lanes} x i64>, i64 2
  %chosen = load ptr, ptr %addresses
  %buffers = getelementptr ptr, ptr %addresses, i64 1
  br label %test
test:
  %row = phi i64 [%start, %entry], [%next, %look], [%next, %take], [%next, %full]
  %taken = phi i64 [0, %entry], [%taken, %look], [%with, %take], [%with, %full]
  %lane = urem i64 %taken, {lanes}
  %inside = icmp slt i64 %row, %stop
  %room = icmp slt i64 %taken, {most}
  %more = and i1 %inside, %room
  br i1 %more, label %look, label %end
look:
  %next = add i64 %row, 1
  %mark = getelementptr i8, ptr %chosen, i64 %row
  %wanted = load i8, ptr %mark
  %skip = icmp eq i8 %wanted, 0
  br i1 %skip, label %test, label %take
take:
  %one = insertelement <{lanes} x i64> poison, i64 %row, i32 0
  %all = shufflevector <{lanes} x i64> %one, <{lanes} x i64> poison, <{lanes} x i32> zeroinitializer
  %place = getelementptr i64, ptr %rows, i64 %lane
  store <{lanes} x i64> %all, ptr %place, align 8  ; the later lanes too, in case it is the last
  %with = add i64 %taken, 1
  %after = add i64 %lane, 1
  %filled = icmp eq i64 %after, {lanes}
  br i1 %filled, label %full, label %test
full:
  call void @{name}(ptr %buffers, ptr %rows)
  br label %test
end:
  %none = icmp eq i64 %lane, 0
  br i1 %none, label %done, label %rest
rest:
  call void @{name}(ptr %buffers, ptr %rows)
  br label %done
done:
  ret void
}}
attributes #0 = {{ noinline nounwind "frame-pointer"="all" "min-legal-vector-width"="512" }}
"""
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_one_at_a_time = threading.Lock()


class _ObjectCode(NamedTuple):
    """A compiled kernel, as an object file."""

    name: str
    scratch_bytes: int
    contents: bytes


class LaneFunction:
    """Like `jax.vmap(function)`, over the leaves whose `rows` say that they are mapped.

    `identity` determines what the function computes. Given one, a later process that finds the
    kernel in the cache does not even trace the function. For `in_place`, see `in_lanes`, and
    for `staged`, `Unrolling`.
    """

    def __init__(
        self,
        function: Callable[..., object],
        structure: PyTreeDef,
        rows: Sequence[Row],
        lanes: int,
        name: str,
        identity: object = None,
        in_place: int = 0,
        staged: float = math.inf,
    ) -> None:
        x64 = bool(jax.config.read("jax_enable_x64"))
        unrolling = _UNROLLING._replace(staged=staged)
        self._aliases = {1 + i: i for i in range(sum(math.prod(x[0]) > 0 for x in rows[:in_place]))}

        @functools.cache
        def translated() -> tuple[Packing, ThreadCode]:
            with jax.enable_x64(x64):
                return packed(function, structure, rows, in_place, unrolling)

        self._translated, self.lanes, self._name = translated, lanes, f"jaxsim_{name}"
        wants_source = bool(os.environ.get("JAXSIM_DUMP"))
        self._key = None if identity is None or wants_source else (identity, structure, rows, x64)
        self._packing = kept(self._key, lambda: translated()[0])

    def kernel(self) -> LaneKernel:
        """Its code, as LLVM reads it."""
        with jaxprs.quickly():
            kernel = as_lanes(self._translated()[1], self._name, self.lanes, not self._aliases)
        dump(f"{kernel.name}.ll", kernel.source)
        return kernel

    @functools.cached_property
    def _code(self) -> _ObjectCode:
        kernel, machine = functools.cache(self.kernel), _processor()
        key = self._key or kernel().name, self.lanes, machine, _binding().llvm_version_info
        most = MOST_AT_ONCE if self._aliases else _ALL
        with _one_at_a_time:
            return kept(key, lambda: _compiled(kernel(), most))

    @functools.cached_property
    def _run(self) -> Callable[..., None]:
        code = self._code
        with _one_at_a_time:
            return _loaded(code)[0]

    def traced(self, chosen: Array, leaves: Sequence[Array]) -> object:
        """The results of the replicates in a mask, from a call that XLA makes."""

        def launch(results: list[jax.ShapeDtypeStruct]) -> Callable[..., Sequence[jax.Array]]:
            call = functools.partial(_call.bind, function=self, results=tuple(results))
            return lambda count, *buffers: call(chosen, *buffers)

        return self._packing.call(launch, len(chosen), leaves)

    def called_by_xla(
        self, results: Sequence[jax.ShapeDtypeStruct], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        """The results of the kernel, which is compiled now if it has not been."""
        assert self._run is not None
        scratch = jax.ShapeDtypeStruct((self._code.scratch_bytes + 1,), np.uint8)
        types = [*results, scratch]
        call = jax.ffi.ffi_call(self._code.name, types, input_output_aliases=self._aliases)
        return call(*operands)[:-1]

    def prepared(
        self, count: int, leaves: Sequence[np.ndarray]
    ) -> tuple[object, Callable[[], Callable[[int, int], None]]]:
        """Room for the results of so many replicates, and a function that each thread calls once.

        That gives it one of its own, which runs the replicates from a first to a stop.
        """
        packing, run = self._packing, self._run
        results = [_aligned((count, *each.shape), each.dtype) for each in packing.results]
        buffers = [np.ones(count, bool), *map(np.ascontiguousarray, packing.buffers(leaves, np))]
        buffers += [each for each in results if each.size]

        def for_a_thread() -> Callable[[int, int], None]:
            own = [*buffers, _aligned((self._code.scratch_bytes,), np.dtype(np.uint8))]
            addresses = (ctypes.c_void_p * len(own))(*[each.ctypes.data for each in own])
            addresses.arrays = own  # type: ignore[attr-defined]  # They must live as long.
            return functools.partial(run, addresses)

        return jax.tree.unflatten(packing.returned, results), for_a_thread


def in_lanes(
    function: Callable[..., Returned],
    axes: object,
    chosen: jax.Array,
    lanes: int,
    staged: int,
    name: str,
) -> Callable[..., Returned]:
    """Like `kernels.as_threads`, for the first `MOST_AT_ONCE` replicates in the mask `chosen`.

    The others keep their states. A replicate's result is the same to the last bit for any number
    of lanes, since no product is fused with a sum.
    """
    own = jax.tree.map(lambda axis: axis == 0, axes, is_leaf=lambda axis: axis is None)

    def launch(*arguments: object) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
        rows = rows_of(leaves, jax.tree.leaves(jax.tree.broadcast(own, arguments)))
        in_place = len(jax.tree.leaves(arguments[0]))
        kernel = LaneFunction(function, structure, rows, lanes, name, None, in_place, staged)
        return kernel.traced(chosen, leaves)

    return launch


def _lower(
    context: mlir.LoweringRuleContext, *operands: object, function: Any, results: Any
) -> Any:
    with jax.enable_x64(True):  # Whatever the setting is now, the types are those of the trace.
        return mlir.lower_fun(functools.partial(function.called_by_xla, results))(
            context, *operands
        )


# JAX traces calls that `vmap` and `grad` then replace, so only one that is lowered is compiled.
_call = Primitive("jaxsim_lanes")
_call.multiple_results = True
_call.def_abstract_eval(
    lambda *_, function, results: [ShapedArray(x.shape, x.dtype) for x in results]
)
mlir.register_lowering(_call, _lower)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector spans two and JAX need not copy them."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


@functools.cache
def _binding() -> ModuleType:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def vector_lanes() -> int:
    """The doubles in one of AVX-512's vectors, or else in one of AVX2's or two of ARM's."""
    return 8 if _binding().get_host_cpu_features().get("avx512f") else 4


def optimised(kernel: LaneKernel, machine: Any, most: int = _ALL) -> Any:
    """The kernel and its handler as a module of LLVM's, for one of its target machines."""
    llvm = _binding()
    sizes = {"lanes": kernel.lanes, "buffers": kernel.buffers + 1, "most": most}
    handler = _HANDLER.format(name=kernel.name, **sizes)
    module = llvm.parse_assembly(kernel.source + handler)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The writer has shared equal values and fused loops, so few passes are worth their time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@functools.cache
def _processor() -> tuple[str, str]:
    return _binding().get_host_cpu_name(), _binding().get_host_cpu_features().flatten()


def _machine() -> Any:
    # The default code model, unlike the small one, allows for constants far from their code.
    target = _binding().Target.from_default_triple()
    return target.create_target_machine(*_processor(), opt=1, jit=True)


@functools.lru_cache(maxsize=16)
def _compiled(kernel: LaneKernel, most: int) -> _ObjectCode:
    machine = _machine()
    contents = machine.emit_object(optimised(kernel, machine, most))
    return _ObjectCode(kernel.name, kernel.scratch_bytes, contents)


@functools.cache  # XLA keeps a target for good, so the engine that holds its code must stay.
def _loaded(code: _ObjectCode) -> tuple[Callable[..., None], object]:
    llvm = _binding()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.contents))
    engine.finalize_object()
    handler = ctypes.c_void_p(engine.get_function_address("handler"))
    jax.ffi.register_ffi_target(code.name, jax.ffi.pycapsule(handler))
    return _Run(engine.get_function_address("run")), engine
