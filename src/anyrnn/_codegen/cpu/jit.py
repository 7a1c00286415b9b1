"""From LLVM text to callable machine code."""

import ctypes
import functools
import hashlib
import os
import sys
import threading
import time
import weakref
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from anyrnn._codegen.cpu import cache, matmul
from anyrnn._codegen.cpu.target import Target
from anyrnn._core.errors import NotFusable, logger

# Part of the cache's key: change it with the way that text becomes object code.
_PIPELINE = 1
# LLVM may call these of its own accord, where the processor has no instruction for the job.
_IMPLICIT = ("memcpy", "memset", "memmove", "floorf", "ceilf", "truncf", "rintf")

_lock = threading.RLock()
_loaded: "weakref.WeakValueDictionary[str, MachineCode]" = weakref.WeakValueDictionary()


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A fork waits for another thread's compile. The child would inherit llvmlite's own lock, held for ever.
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_unlock_after_fork
    )


class MachineCode:
    """Loaded code. Its addresses are valid for as long as this object lives."""

    def __init__(self, object_code: bytes, target: Target, names: list[str]) -> None:
        module = llvm.parse_assembly("")
        module.triple = target.triple
        # The engine takes the machine over, so each needs its own.
        self._engine = llvm.create_mcjit_compiler(module, _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.addresses: dict[str, int] = {name: self._engine.get_function_address(name) for name in names}
        if not all(self.addresses.values()):
            raise NotFusable("its generated code could not be loaded")


def may_execute() -> bool:
    """Not under systemd's MemoryDenyWriteExecute, for one. LLVM would load the code, and the call would crash."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return False
    return True


def load(module: Any, target: Target) -> MachineCode:
    if not may_execute():
        raise NotFusable("this process may not make memory executable")
    text = str(module)
    key = hashlib.sha256(
        repr((text, target, llvmlite.__version__, llvm.llvm_version_info, _PIPELINE)).encode()
    ).hexdigest()
    with _lock:
        if (code := _loaded.get(key)) is None:
            declared = [function.name for function in module.functions if function.is_declaration]
            _provide([*_IMPLICIT, *(name for name in declared if not name.startswith("llvm."))], target)
            began, object_code = time.perf_counter(), cache.read(key)
            source = "compiled" if object_code is None else "read from the cache"
            if object_code is None:
                object_code = compile_object(text, target)
                cache.write(key, object_code)
            logger.info("CPU code %s: %s in %.2f s", key[:8], source, time.perf_counter() - began)
            defined = [function.name for function in module.functions if function.blocks and not function.linkage]
            code = _loaded[key] = MachineCode(object_code, target, defined)
        return code


def compile_object(text: str, target: Target) -> bytes:
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # Kernels are written as vectors already; LLVM's full pipeline would only take longer.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        _free(passes)
        return bytes(machine.emit_object(module))


def _free(passes: Any) -> None:
    """llvmlite never does: its class inherits an empty `_dispose` ahead of the real one."""
    if dispose := getattr(getattr(llvm, "NewPassManager", None), "_dispose", None):
        dispose(passes)
        passes.detach()


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, codemodel="jitdefault", jit=True
    )


@functools.cache
def _library(target: Target) -> MachineCode:
    return load(matmul.emit_library(target), target)


def _provide(names: list[str], target: Target) -> None:
    """LLVM ends the process on a symbol that it cannot find, so each is looked up here first."""
    c_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    for name in names:
        if name.startswith("anyrnn_"):
            address = _library(target).addresses[name]
        elif hasattr(c_library, name):
            address = ctypes.cast(getattr(c_library, name), ctypes.c_void_p).value or 0
        else:
            raise NotFusable(f"its kernel needs the C function {name}, which this platform does not offer")
        llvm.add_symbol(name, address)
