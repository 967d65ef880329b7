"""Numba functions as cached object files, which load in a tenth of the half second that Numba's own cache needs."""

import ctypes
import hashlib
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from llvmlite import binding as llvm
from platformdirs import user_cache_path

from facenym.atomic import atomic_write_bytes

_ENTRY_NAME = "entry"


@cache
def load_function(name: str, parameter_count: int) -> Callable[..., None]:
    """Return the `numba.cfunc` at `name` (`module:function`), whose parameters are all pointers.

    It is compiled for this processor on first use. It must not allocate or raise, which need Numba's runtime.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(*processor, opt=3, jit=True)
    spec = find_spec(name.partition(":")[0])
    assert spec and spec.origin
    key = repr((name, machine.triple, processor, llvm.llvm_version_info)).encode() + Path(spec.origin).read_bytes()
    path = user_cache_path("facenym") / "code" / f"{hashlib.sha256(key).hexdigest()}.o"
    try:
        code = path.read_bytes()
    except OSError:
        code = _compile_function(name, machine)
        with suppress(OSError):  # without a writable cache, each process compiles
            atomic_write_bytes(path, code, 0o600)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * parameter_count)(engine.get_function_address(_ENTRY_NAME))
    vars(function)["engine"] = engine  # it owns the code's memory
    return function


def _compile_function(name: str, machine: llvm.TargetMachine) -> bytes:
    function = pkgutil.resolve_name(name)
    module = llvm.parse_assembly(function.inspect_llvm())
    for definition in module.functions:
        if definition.name == function.native_name:
            definition.name = _ENTRY_NAME
        elif not definition.is_declaration:
            definition.linkage = "internal"  # so that the optimizer removes every call to Numba's runtime
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    assert all(x.name.startswith("llvm.") for x in module.functions if x.is_declaration)
    return bytes(machine.emit_object(module))
