"""The binding: ggml's functions through ctypes, with every struct left opaque."""

import atexit
import ctypes
import os
from collections import deque
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint8, c_void_p
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ggufsmith.container import F32, TensorType
from ggufsmith.errors import Error, log
from ggufsmith.forks import TurnLock
from ggufsmith.quantities import release_of
from ggufsmith.runtime.backends.ggml.advice import way_to_load
from ggufsmith.runtime.backends.ggml.search import VARIABLE, find_library, plugin_folders

Handle = int  # the address of one of ggml's structs

CPU_DEVICE, GPU_DEVICE, INTEGRATED_GPU_DEVICE = range(3)  # enum ggml_backend_dev_type
I32, I64 = 26, 27  # enum ggml_type
_OLDEST, _TOO_NEW = (0, 12), (2, 0)
_PRECISION_F32, _PRECISION_Q8 = 10, 30
_LOG_ERROR = 4  # enum ggml_log_level
_OTHER_BUILD = f"point {VARIABLE} at a build from 0.12 to 1.x, or install the extra '.[ggml]'"


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_LogCallback = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_P, _I64, _SIZE = c_void_p, c_int64, c_size_t

# Names without "ggml_", and for each group its result and then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "log_set": (None, _P, _P),
    # Devices
    "backend_load_all_from_path": (None, c_char_p),
    "backend_dev_count": (_SIZE,),
    "backend_dev_get": (_P, _SIZE),
    "backend_dev_by_type": (_P, c_int),
    "backend_dev_type": (c_int, _P),
    "backend_dev_name backend_dev_description backend_reg_name": (c_char_p, _P),
    "backend_dev_memory": (None, _P, _P, _P),
    "backend_dev_buffer_type backend_dev_backend_reg": (_P, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_dev_init backend_reg_get_proc_address": (_P, _P, c_char_p),
    # Memory
    "init": (_P, InitParams),
    "free backend_free backend_buffer_free backend_sched_free": (None, _P),
    "tensor_overhead": (_SIZE,),
    "new_tensor_2d": (_P, _P, c_int, _I64, _I64),
    "new_tensor_3d": (_P, _P, c_int, _I64, _I64, _I64),
    "blck_size": (_I64, c_int),
    "type_size": (_SIZE, c_int),
    "nbytes backend_buffer_get_size": (_SIZE, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_cpu_buffer_from_ptr": (_P, _P, _SIZE),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buffer_clear": (None, _P, c_uint8),
    "backend_tensor_set backend_tensor_get": (None, _P, _P, _SIZE, _SIZE),
    "backend_tensor_copy": (None, _P, _P),
    # Graphs
    "graph_overhead_custom": (_SIZE, _SIZE, c_bool),
    "new_graph_custom": (_P, _P, _SIZE, c_bool),
    "build_forward_expand": (None, _P, _P),
    "set_input set_output": (None, _P),
    "backend_sched_new": (_P, _P, _P, c_int, _SIZE, c_bool, c_bool),
    "backend_sched_reserve backend_sched_alloc_graph": (c_bool, _P, _P),
    "backend_sched_set_tensor_backend": (None, _P, _P, _P),
    "backend_sched_graph_compute": (c_int, _P, _P),
    "flash_attn_ext_add_sinks soft_max_add_sinks": (None, _P, _P),
    # Ops, which all take a context first
    "cont transpose tanh silu gelu gelu_erf relu sigmoid soft_max": (_P, _P, _P),
    "add mul mul_mat get_rows repeat": (_P, _P, _P, _P),
    "swiglu_split geglu_split geglu_erf_split reglu_split": (_P, _P, _P, _P),
    "swiglu_oai": (_P, _P, _P, _P, c_float, c_float),
    "argsort_top_k cast": (_P, _P, _P, c_int),
    "scale norm rms_norm": (_P, _P, _P, c_float),
    "set_rows mul_mat_id add_id": (_P, _P, _P, _P, _P),
    "reshape_3d": (_P, _P, _P, _I64, _I64, _I64),
    "view_2d": (_P, _P, _P, _I64, _I64, _SIZE, _SIZE),
    "view_3d": (_P, _P, _P, _I64, _I64, _I64, _SIZE, _SIZE, _SIZE),
    "permute": (_P, _P, _P, *[c_int] * 4),
    "rope_ext": (_P, *[_P] * 4, *[c_int] * 3, *[c_float] * 6),
    "soft_max_ext": (_P, _P, _P, _P, c_float, c_float),
    "flash_attn_ext": (_P, *[_P] * 5, *[c_float] * 3),
}
# Only recurrences need these, so a library without them still runs every other graph.
_RECURRENT_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "softplus": (_P, _P, _P),
    "ssm_conv": (_P, _P, _P, _P),
    "concat": (_P, _P, _P, _P, c_int),
    "reshape_4d": (_P, _P, _P, *[_I64] * 4),
    "view_4d": (_P, _P, _P, *[_I64] * 4, *[_SIZE] * 4),
    "gated_delta_net": (_P, *[_P] * 7, _I64),  # 0.12 has no last argument, and ignores it
}


class Library:
    """`library.name` is the function ggml_name. Calls release the GIL."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._process = os.getpid()
        try:
            self._dll = ctypes.CDLL(str(path))  # which finds its siblings' symbols too
        except OSError as error:
            way_out = way_to_load(error) or _OTHER_BUILD
            raise Error(f"cannot be loaded: {error}", way_out, file=path) from error
        self.version = self._usable_version()
        for names, types in _FUNCTIONS.items():
            for name in names.split():
                setattr(self, name, self._bind(name, *types))
        self.lacking = [n for n in _RECURRENT_FUNCTIONS if not hasattr(self._dll, f"ggml_{n}")]
        for name in _RECURRENT_FUNCTIONS.keys() - self.lacking:
            setattr(self, name, self._bind(name, *_RECURRENT_FUNCTIONS[name]))
        unified = hasattr(self._dll, "ggml_prec_set_acc")  # 1.0 merged the two older functions
        self._set_precision = {
            op: self._bind("prec_set_acc" if unified else f"{op}_set_prec", None, _P, c_int)
            for op in ("mul_mat", "flash_attn_ext", *["mul_mat_id"] * unified)
        }
        self._set_rounding = self._bind("prec_set_src", None, _P, c_int, c_int) if unified else None
        self.complaints: deque[str] = deque(maxlen=8)  # the last errors that ggml has logged
        self._log = _LogCallback(self._log_quietly)
        self.log_set(self._log, None)
        atexit.register(self.log_set, None, None)  # C++ destructors outlive the interpreter
        self._load_plugins()

    def __getattr__(self, name: str) -> Any:
        """Only for the type checker: every function is bound at the start."""
        raise AttributeError(name)

    @property
    def inherited(self) -> bool:
        """Loaded before a fork. Loading starts the GPUs' drivers, and they do not survive one."""
        return self._process != os.getpid()

    @property
    def release(self) -> tuple[int, ...]:
        return release_of(self.version)[:2]

    @cached_property
    def delta_net_counts_states(self) -> bool:
        """Whether ggml_gated_delta_net is told by an argument how many states to return.

        A build between two releases bears the older one's number, so the function is asked for
        two, with every size 1: in either form that is a sound call.
        """
        context = self.init(InitParams(2 * self.tensor_overhead(), None, no_alloc=True))
        one = self.new_tensor_2d(context, F32.id, 1, 1)
        values = self.nbytes(self.gated_delta_net(context, *[one] * 6, 2)) // 4
        self.free(context)
        return bool(values == 3)  # the token's result, and the states

    def precisely(self, op: str, node: Handle) -> Handle:
        """GPUs would otherwise sum in f16, which overflows on real models, and Blackwell would
        round activations to 4 bits for an FP4 matrix. Before 1.0, only the sums can be asked for,
        and not those of the experts' products."""
        if op in self._set_precision:
            self._set_precision[op](node, _PRECISION_F32)
        if self._set_rounding and op != "flash_attn_ext":
            self._set_rounding(node, _PRECISION_Q8, 1)
        return node

    def knows(self, type: TensorType) -> bool:
        """ggml aborts on an id beyond its table, and a fork may give a name to other blocks."""
        if not hasattr(self._dll, f"dequantize_row_{type.name.lower()}"):
            return False
        sizes = self.blck_size(type.id), self.type_size(type.id)
        return sizes == (type.block_weights, type.block_bytes)

    def extension(self, device: Handle, name: str, *types: Any) -> Any:
        """A function that only some devices have, or None."""
        registry = self.backend_dev_backend_reg(device)
        address = self.backend_reg_get_proc_address(registry, f"ggml_backend_{name}".encode())
        return ctypes.CFUNCTYPE(*types)(address) if address else None

    def _usable_version(self) -> str:
        if not hasattr(self._dll, "ggml_version"):
            raise Error("this ggml is too old to state its version", _OTHER_BUILD, file=self.path)
        version: str = self._bind("version", c_char_p)().decode(errors="replace")
        if not _OLDEST <= release_of(version) < _TOO_NEW:
            raise Error(f"cannot use ggml {version}", _OTHER_BUILD, file=self.path)
        return version

    def _bind(self, name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(self._dll, f"ggml_{name}", None)
        if function is None:
            raise Error(f"ggml {self.version} lacks ggml_{name}", _OTHER_BUILD, file=self.path)
        function.restype, function.argtypes = result, arguments
        return function

    def _log_quietly(self, level: int, text: bytes, user_data: Handle | None) -> None:
        line = text.decode(errors="replace").rstrip()
        log.debug("ggml: %s", line)
        if level == _LOG_ERROR:
            self.complaints.append(line)

    def _load_plugins(self) -> None:
        for folder in plugin_folders(self.path):
            if folder.is_dir():  # ggml_backend_load_all would search the current directory
                self.backend_load_all_from_path(os.fsencode(folder))
            if self.backend_dev_by_type(CPU_DEVICE):
                return
        raise Error("found no libggml-cpu that fits it", _OTHER_BUILD, file=self.path)


_loading = TurnLock()


def load_library() -> Library | None:
    """The ggml of this process, which can hold only one; None if none is installed."""
    with _loading.held():
        return _load_once()


@cache
def _load_once() -> Library | None:
    path = find_library()
    return Library(path) if path else None
