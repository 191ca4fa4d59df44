"""Everything of Triton's and torch's that a tool may patch while it runs. See `seam`."""

import functools

from triton.runtime.autotuner import Autotuner

from tilewright.compat.seam import Attribute, Hook

_JIT, _COMPILER = "triton.runtime.jit:JITFunction", "triton.compiler.compiler"
_KERNEL, _TUNER = f"{_COMPILER}:CompiledKernel", "triton.runtime.autotuner:Autotuner"
_GENERATOR = "triton.compiler.code_generator:CodeGenerator"
_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_BENCHMARKER = "torch._inductor.runtime.benchmarking:benchmarker"

# A launch, from `kernel[grid](...)` to the driver.
JIT_RUN = Hook(_JIT, "run")
JIT_WITH_GRID = Attribute(_JIT, "__getitem__")
JIT_COMPILE = Hook(_JIT, "_do_compile")
JIT_CACHES = Attribute(_JIT, "device_caches")
COMPILE = Hook(_COMPILER, "compile", everywhere=True)
KERNEL_INIT = Hook(_KERNEL, "__init__")
KERNEL_LOAD = Hook(_KERNEL, "_init_handles")
KERNEL_WITH_GRID = Hook(_KERNEL, "__getitem__")
KERNEL_METADATA = Attribute(_KERNEL, "launch_metadata")
KERNEL_LAUNCHER = Hook(_KERNEL, "run")
GPU_LAUNCH = Hook("triton.backends.nvidia.driver:CudaLauncher", "__call__")
CAPTURED_LAUNCH = Hook("tilewright.compat.triton.compiled:CapturedLauncher", "__call__")

# The driver.
ACTIVE_DRIVER = Hook("triton.runtime.driver:DriverConfig", "active")
CHOSEN_DRIVER = Attribute("triton.runtime.driver:driver", "_active")
DEFAULT_DRIVER = Attribute("triton.runtime.driver:driver", "_default")

# The front end, and the interpreter that may take its place.
GENERATOR_INIT = Hook(_GENERATOR, "__init__")
VISIT = Hook(_GENERATOR, "visit")
CONSTEXPR_CALL = Hook("triton.runtime.jit:ConstexprFunction", "__call__")
WRAPPING_OPS = [
    Hook("triton.language.semantic:TritonSemantic", name) for name in ("add", "sub", "mul", "shl")
]
INTERPRETED_RUN = Hook("triton.runtime.interpreter:InterpretedFunction", "run")
INTERPRET_KNOB = Attribute("triton.knobs:runtime_knobs", "interpret")

# Autotuning and benchmarks.
TUNER_RUN = Hook(_TUNER, "run")
TUNER_SUBCLASSED = Attribute(_TUNER, "__init_subclass__")
TUNER_PRUNE = Hook(_TUNER, "prune_configs")
TUNER_TRIAL = Hook(_TUNER, "_bench")
TUNER_DISK_CACHE = Hook(_TUNER, "check_disk_cache")
TUNER_TIMER = Attribute(_TUNER, "do_bench")
TUNER_CHOICES = Attribute(_TUNER, "cache")
BENCHMARK_SWEEP = Hook("triton.testing:Mark", "_run")

# Dynamo. The first two are called around its outermost compile only.
DYNAMO_START = Hook("torch._dynamo.callback:CompilationCallbackHandler", "run_start_callbacks")
DYNAMO_END = Hook("torch._dynamo.callback:CompilationCallbackHandler", "run_end_callbacks")
DYNAMO_REASONS = Hook("torch._dynamo.convert_frame", "get_and_maybe_log_recompilation_reasons")

# Inductor.
INDUCTOR_RUN = Hook(f"{_HEURISTICS}:CachingAutotuner", "run")
INDUCTOR_TRIAL = Hook(f"{_HEURISTICS}:CachingAutotuner", "bench")
INDUCTOR_TRIALS = Hook(f"{_HEURISTICS}:CachingAutotuner", "benchmark_all_configs")
INDUCTOR_STATIC = Attribute(f"{_HEURISTICS}:StaticTritonCompileResult", "can_statically_launch")
INDUCTOR_TIMERS = [
    Hook(_BENCHMARKER, "benchmark_gpu"),
    Hook(_BENCHMARKER, "benchmark_gpu_with_cuda_graph", optional=True),  # not in torch 2.11
]

# Torch.
AS_STRIDED = Hook("torch:Tensor", "as_strided")
TORCH_CHECK = Hook("torch", "_check")
# What `Function.apply` calls, even if a script has bound that beforehand.
AUTOGRAD_APPLY = Attribute("torch.autograd.function:_SingleLevelFunction", "apply")
SYNCHRONIZE = Hook("torch:_C", "_cuda_synchronize")
OPTIMIZER_STEP_COUNT = Hook("torch.optim.optimizer", "_get_value", everywhere=True)
ADAM_STEP_COUNT = Attribute("torch.optim.adam", "_get_value")  # the same, with no call in between
UNWRAP_DTENSORS = Hook("torch.testing._comparison", "_unwrap_dtensor_for_comparison", optional=True)
GRAPH_BEGIN = Hook("torch.cuda:CUDAGraph", "capture_begin")
GRAPH_END = Hook("torch.cuda:CUDAGraph", "capture_end")
GRAPH_REPLAY = Hook("torch.cuda:CUDAGraph", "replay")

# Other profilers.
KINETO_START = Hook("torch.autograd.profiler:profile", "_prepare_trace")
PROTON_START = Hook("triton.profiler.profile", "start", everywhere=True)


@functools.cache
def public(owner: object, name: str, *, everywhere: bool = False) -> Hook:
    """For a family of public functions, such as those of `torch.cuda`."""
    return Hook(owner, name, everywhere=everywhere)


def tuner_runs() -> list[Hook]:
    """`run` of the autotuner, and of each subclass that has its own."""
    kinds = Autotuner.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [TUNER_RUN, *(public(kind, "run") for kind in kinds if "run" in vars(kind))]
