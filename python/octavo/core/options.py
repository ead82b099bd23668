"""Every engine option, once. Keywords, flags and docs/reference/options.md come from here."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from msgspec import Meta, Struct

from octavo.core.arguments.resolution import OFFLINE, Resolution
from octavo.core.messages import LogprobsMode
from octavo.core.speculation import Speculation
from octavo.core.validation import (
    Count,
    InvalidValue,
    Positive,
    Seed,
    check_fields,
    checked,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

T = TypeVar("T")
ContentFormat = Literal["auto", "string", "openai"]


def option(default: T, help: str) -> T:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class OptionGroup:
    """A set of related options, each checked against its annotation."""

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class ModelOptions(OptionGroup):
    """Which model to load, and how."""

    model: str = option(
        DEFAULT_MODEL,
        "A Hugging Face model id, a folder or a GGUF file. org/name:Q4_K_M or org/name:file.gguf "
        "picks a GGUF file on the Hub.",
    )
    revision: str | None = option(None, "A branch, tag or commit of the model on the Hub.")
    trust_remote_code: bool = option(
        False, "Let a tokenizer run its own Python code. A model's is never run."
    )
    download_dir: str | None = option(None, "Where downloads go. Default: the Hugging Face cache.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto",
        "auto is the checkpoint's 16-bit type, or bfloat16 for a float32 checkpoint other than "
        "a BERT-like classifier. float32 keeps activations and the KV cache in float32.",
    )
    max_model_len: Positive | None = option(
        None, "The most tokens in a sequence, prompt and output together. Default: the model's."
    )
    load_format: Literal["auto", "safetensors", "pt", "gguf", "dummy", "sharded_state"] = option(
        "auto",
        "auto prefers safetensors to .bin files (pt), and both to gguf. dummy makes random "
        "weights. sharded_state reads what save_sharded_state wrote.",
    )
    hf_overrides: dict[str, Any] | None = option(None, "Values that replace those in config.json.")
    model_impl: Literal["auto", "octavo", "transformers"] = option(
        "auto",
        "auto takes Octavo's own family if there is one, and else transformers' modules with "
        "Octavo's attention and linear layers.",
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto",
        "Whether the model generates, or embeds, classifies and scores. auto pools with encoders, "
        "classifiers, models saved without a head, and those saved by sentence-transformers.",
    )
    rope_scaling: dict[str, Any] | None = option(
        None,
        'Stretches rotary positions, as in {"rope_type": "yarn", "factor": 4}. '
        "The default max_model_len grows with it.",
    )
    quantization: str | None = option(
        None,
        "int8, int4 or fp8 quantises an ordinary checkpoint as it loads. A quantised checkpoint "
        "needs no option; vLLM's names for its method are accepted.",
    )
    generation_config: Literal["auto", "vllm"] = option(
        "auto",
        "auto takes a request's defaults from the model's generation_config.json. vllm takes only "
        "the tokens that start and end an answer from it.",
    )
    override_generation_config: dict[str, Any] | None = option(
        None, 'Values that replace those in generation_config.json, as in {"top_h": null}.'
    )
    mmproj: str | None = option(
        None,
        "The projector file that lets a GGUF model take images, or none. Default: the one beside "
        "the model.",
    )


@dataclass(frozen=True)
class FrontendOptions(OptionGroup):
    """How prompts become requests."""

    tokenizer: str | None = option(None, "A Hub id or folder. Default: the model's tokenizer.")
    tokenizer_revision: str | None = option(
        None, "A branch, tag or commit of the tokenizer on the Hub."
    )
    tokenizer_mode: Literal["auto", "hf", "slow", "deepseek_v32", "deepseek_v4"] = option(
        "auto",
        "slow takes transformers' Python or SentencePiece tokenizer, and is refused if the model "
        "has none. deepseek_v32 and deepseek_v4 take the built-in chat template of that name, as "
        "auto does for such a model if it has no template.",
    )
    chat_template_content_format: ContentFormat = option(
        "auto",
        "How a message's text reaches the chat template: as a string, or with openai as a list of "
        "one part. auto finds what the template takes. Images always come as it takes them.",
    )
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    seed: Seed = option(0, "Seeds the requests that have no seed of their own.")
    max_logprobs: Count = option(
        20, "The most top logprobs that a request may ask for at each token."
    )


@dataclass(frozen=True)
class MediaOptions(OptionGroup):
    """Images and audio."""

    allowed_media_domains: tuple[str, ...] = option(
        (), "The hosts that images may be fetched from, each as host or host:port. Default: none."
    )
    allowed_local_media_path: str | None = option(
        None, "The folder under which file: URLs may be read. Default: none."
    )
    max_media_bytes: Positive = option(
        32 << 20, "The most bytes fetched for one prompt, and the largest local file."
    )
    media_fetch_timeout: Annotated[float, Meta(gt=0, le=3600)] = option(
        10.0, "Seconds for fetching all of one prompt's images."
    )
    # Pillow itself warns beyond this bound.
    max_image_pixels: Annotated[int, Meta(ge=1, le=89_478_485)] = option(
        1 << 26, "The most pixels in an image, which is checked before it is decoded."
    )
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, 'The most images in a prompt. Default: {"image": 32}.'
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, 'Settings of the image processor, as in {"size": {"longest_edge": 1024}}.'
    )
    max_audio_seconds: Positive = option(3600, "The longest recording.")

    def __post_init__(self) -> None:
        super().__post_init__()
        name = "limit_mm_per_prompt"
        limits = checked(name, self.limit_mm_per_prompt, _MediaLimits | None)
        if limits and limits.video:
            raise InvalidValue(f"Octavo takes no video; in {name}, set it to 0 or drop it", name)
        if any(not host or {"/", "*"} & set(host) for host in self.allowed_media_domains):
            name = "allowed_media_domains"
            raise InvalidValue(f"{name} takes whole host names, such as example.com", name)

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", 32)


class _MediaLimits(Struct, forbid_unknown_fields=True):
    image: Count = 0
    audio: Count = 1
    video: Count = 0


@dataclass(frozen=True)
class BatchOptions(OptionGroup):
    """The size of a step, and which requests get into it."""

    max_num_seqs: Annotated[int, Meta(ge=1, le=2**16)] | None = option(
        None,
        "The most sequences that run at once. Default: 1024 on a GPU of 70 GiB or more, for "
        "contexts of up to 262,144 tokens, and otherwise 256.",
    )
    max_num_batched_tokens: Annotated[int, Meta(ge=1, le=2**20)] | None = option(
        None,
        "The most tokens in a step; longer prompts go in chunks. "
        "Default: 8192 on a GPU; 512 on a CPU, divided among up to four pipeline stages.",
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs",
        "fcfs takes requests in order of arrival. priority lets each have a priority, and takes "
        "the lowest number first.",
    )


@dataclass(frozen=True)
class CacheOptions(OptionGroup):
    """The paged KV cache."""

    block_size: Annotated[int, Meta(ge=16, le=4096, multiple_of=16)] | None = option(
        None,
        "Tokens in a page: a multiple of 16, and of the tokens that the model pools into one "
        "entry. Default: the least such, which is 128 for DeepSeek-V4 and otherwise 16.",
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto",
        "auto follows dtype. fp8 is fp8_e4m3: half the memory, with the checkpoint's scales.",
    )
    enable_prefix_caching: bool = option(True, "Reuse pages between requests with a common prefix.")
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = option(
        0.9, "On a GPU, the share of its memory for weights, activations and cache together."
    )
    kv_cache_memory_bytes: Annotated[int, Meta(ge=1)] | None = option(
        None,
        "The cache's size on each rank. Default on a CPU: 4 GiB, or half of the rank's part of the "
        "free memory if that is less. "
        "It takes memory only as it fills. On a GPU it overrides gpu_memory_utilization.",
    )
    num_gpu_blocks_override: Positive | None = option(
        None, "The cache's size in pages, on any device. It overrides the size in bytes."
    )
    num_state_slots: Annotated[int, Meta(ge=2)] | None = option(
        None,
        "For a model with recurrent layers, how many states the cache holds: one for each running "
        "sequence, and the rest for snapshots and drafts. Default: up to half of the cache's size.",
    )


@dataclass(frozen=True)
class OffloadOptions(OptionGroup):
    """The prefix cache in host memory and on disk."""

    kv_offloading_size: Annotated[float, Meta(ge=0, le=2**20)] | None = option(
        None,
        "GiB of host memory for the prefixes that the KV cache evicts, for all ranks of an engine "
        "together. Default: none on a CPU; on GPUs, a quarter of the free memory.",
    )
    kv_offloading_backend: Literal["native"] = option("native", "Octavo has only its own.")
    kv_offloading_dir: str | None = option(
        None, "A folder that keeps prefixes on disk, also between runs. Default: none."
    )
    kv_offloading_disk_size: Annotated[float, Meta(gt=0, le=2**30)] = option(
        32.0, "GiB that the folder may hold, for all engines that share it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_offloading_dir == "":
            name = "kv_offloading_dir"
            raise InvalidValue(f"{name} is empty; name a folder, or leave it out", name)
        default = OffloadOptions.kv_offloading_disk_size
        if self.kv_offloading_disk_size != default and not self.kv_offloading_dir:
            name = "kv_offloading_disk_size"
            raise InvalidValue(f"{name} needs kv_offloading_dir; set that too", name)


@dataclass(frozen=True)
class DeviceOptions(OptionGroup):
    """Where the model runs."""

    device: str = option(
        "auto", "auto, cpu, cuda or cuda:N. cuda also names an AMD GPU, as in torch."
    )
    enforce_eager: bool = option(False, "Call each op from Python, instead of replaying a graph.")
    max_seq_len_to_capture: Positive | None = option(
        None, "On a GPU, a step with a longer sequence uses no graph. Default: no limit."
    )
    attention_backend: Literal["auto", "native", "flash_attn", "torch"] = option(
        "auto", "auto takes the first of the others that suits the model. Only native uses graphs."
    )
    batch_invariant: bool = option(
        False,
        "On a GPU, give a request the same tokens and logprobs, bit for bit, whatever else runs "
        "beside it. A CPU always does.",
    )


_Ranks = Annotated[int, Meta(ge=1, le=1024)]
_Timeout = Annotated[float, Meta(ge=1, le=1e5)]


@dataclass(frozen=True)
class ParallelOptions(OptionGroup):
    """Several devices."""

    tensor_parallel_size: _Ranks = option(1, "How many ranks share each layer.")
    pipeline_parallel_size: _Ranks = option(1, "How many stages the layers are divided into.")
    data_parallel_size: _Ranks = option(
        1,
        "How many replicas there are, each with its own sequences and cache. LLM has several only "
        "with enable_expert_parallel.",
    )
    enable_expert_parallel: bool = option(
        False,
        "Give each rank of every replica some whole experts, instead of a slice of them all.",
    )
    distributed_executor_backend: Literal["mp", "ray", "external_launcher"] | None = option(
        None,
        "mp runs ranks as local processes, and ray on a cluster that you have started. With "
        "external_launcher, each of your torchrun ranks makes an LLM. "
        "Default: mp, unless the GPUs are on other nodes.",
    )
    master_addr: str | None = option(
        None, "With ray, the address at which ranks meet. Default: the one that Ray has for rank 0."
    )
    master_port: Annotated[int, Meta(ge=0, le=65535)] = option(0, "Its port. 0 takes a free one.")
    distributed_timeout_seconds: _Timeout = option(
        60.0,
        "How long a rank may be silent, or take to reach the others. A step may take 5 times as "
        "long, and loading 60 times.",
    )
    placement_timeout_seconds: _Timeout = option(
        45.0, "How long to wait for a Ray cluster to have room. Raise it for an autoscaler."
    )

    @property
    def joint_replicas(self) -> int:
        """How many replicas an engine has: all of them if they share their experts, or else one."""
        return self.data_parallel_size if self.enable_expert_parallel else 1

    @property
    def engines(self) -> int:
        return self.data_parallel_size // self.joint_replicas

    @property
    def expert_parallel_size(self) -> int:
        """Among how many ranks each block's experts are divided."""
        return self.tensor_parallel_size * self.joint_replicas if self.enable_expert_parallel else 1

    @property
    def world_size(self) -> int:
        """How many ranks an engine has."""
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.joint_replicas

    @property
    def all_ranks(self) -> int:
        return self.world_size * self.engines

    @property
    def has_workers(self) -> bool:
        """Whether runners live outside their engine's process."""
        several = self.world_size > 1 or self.distributed_executor_backend is not None
        return several and not self.is_external

    @property
    def is_external(self) -> bool:
        """Whether this process is one rank, of those that the user's launcher has started."""
        return self.distributed_executor_backend == "external_launcher"

    def check_driven(self) -> None:
        """Refuse ranks that plan for themselves, where requests may come at any time."""
        if self.is_external:
            name = "distributed_executor_backend"
            raise InvalidValue(f"external_launcher works only with LLM; leave {name} out", name)

    @property
    def in_one_process(self) -> bool:
        """Whether the Python objects of an `LLM` or `AsyncLLM` can reach its model."""
        return not self.has_workers and self.data_parallel_size == 1


@dataclass(frozen=True)
class LoraOptions(OptionGroup):
    """LoRA adapters."""

    enable_lora: bool = option(False, "Let requests name an adapter.")
    max_loras: Annotated[int, Meta(ge=1, le=1024)] = option(1, "The most adapters in one step.")
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] = option(16, "The largest rank.")
    max_cpu_loras: Positive | None = option(
        None, "How many adapters stay in host memory. Default: max_loras."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for each in fields(self):
            if not self.enable_lora and getattr(self, each.name) != each.default:
                raise InvalidValue(f"{each.name} needs enable_lora; set that too", each.name)
        if (self.max_cpu_loras or self.max_loras) < self.max_loras:
            raise InvalidValue("max_cpu_loras must be at least max_loras", "max_cpu_loras")


@dataclass(frozen=True)
class DraftingOptions(OptionGroup):
    """Speculative decoding."""

    speculative_config: dict[str, Any] | None = option(
        None,
        'As in {"method": "ngram", "num_speculative_tokens": 5}, {"method": "mtp"}, or '
        '{"model": DRAFT} with a draft model or an EAGLE-3 head.',
    )

    @property
    def speculation(self) -> Speculation | None:
        return checked("speculative_config", self.speculative_config, Speculation | None)


@dataclass(frozen=True)
class TrainingOptions(OptionGroup):
    """Reinforcement learning."""

    enable_sleep_mode: bool = option(False, "Allow `sleep`, which gives the engine's memory back.")
    logprobs_mode: LogprobsMode = option(
        "raw_logprobs",
        "What the logprobs of sampled tokens hold. processed is after penalties, masks, "
        "temperature, min_p, top_k and top_p. A prompt's are always raw_logprobs.",
    )


@dataclass(frozen=True)
class EngineOptions:
    """All options of an engine, in groups. A part of the code takes only the groups it reads."""

    model: ModelOptions = field(default_factory=ModelOptions)
    frontend: FrontendOptions = field(default_factory=FrontendOptions)
    media: MediaOptions = field(default_factory=MediaOptions)
    batch: BatchOptions = field(default_factory=BatchOptions)
    cache: CacheOptions = field(default_factory=CacheOptions)
    offload: OffloadOptions = field(default_factory=OffloadOptions)
    device: DeviceOptions = field(default_factory=DeviceOptions)
    parallel: ParallelOptions = field(default_factory=ParallelOptions)
    lora: LoraOptions = field(default_factory=LoraOptions)
    drafting: DraftingOptions = field(default_factory=DraftingOptions)
    training: TrainingOptions = field(default_factory=TrainingOptions)

    def __post_init__(self) -> None:
        speculation, parallel = self.drafting.speculation, self.parallel
        if speculation and speculation.kind != "ngram" and parallel.pipeline_parallel_size > 1:
            raise InvalidValue(
                'a draft model or head cannot run in a pipeline; use {"method": "ngram"}, or '
                "tensor_parallel_size",
                "speculative_config",
            )
        for name in "kv_offloading_size", "kv_offloading_dir":
            if getattr(self.offload, name) and not self.cache.enable_prefix_caching:
                raise InvalidValue(f"{name} needs enable_prefix_caching; leave one out", name)
        if parallel.is_external:
            self._check_external()
        for name in "master_addr", "master_port":
            if getattr(parallel, name) and not parallel.has_workers:
                raise InvalidValue(f"a single rank meets no other; leave {name} out", name)
        if parallel.master_port and parallel.engines > 1:
            raise InvalidValue("replicas cannot share one master_port; leave it out", "master_port")

    def _check_external(self) -> None:
        parallel, offload = self.parallel, self.offload
        shared = parallel.tensor_parallel_size > 1  # Ranks would not agree on when a load is done.
        given = {
            "pipeline_parallel_size": parallel.pipeline_parallel_size > 1,
            "data_parallel_size": parallel.data_parallel_size > 1,
            "master_addr": parallel.master_addr,
            "master_port": parallel.master_port,
            "kv_offloading_size": shared and offload.kv_offloading_size,
            "kv_offloading_dir": shared and offload.kv_offloading_dir,
        }
        if name := next(filter(given.get, given), None):
            raise InvalidValue(f"{name} does not work with external_launcher; leave it out", name)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "EngineOptions":
        """Sort flat keywords, which may be vLLM's, into their groups. `None` means the default."""
        groups = get_type_hints(cls)
        group_of = {f.name: name for name, group in groups.items() for f in fields(group)}
        resolution = Resolution(group_of, OFFLINE)
        resolution.add(keywords)
        given: dict[str, dict[str, Any]] = {name: {} for name in groups}
        for keyword, value in resolution.finish().items():
            if keyword in ("dtype", "device"):  # Either may come as torch's own object.
                value = str(value).removeprefix("torch.")
            given[group_of[keyword]][keyword] = value
        return cls(**{name: group(**given[name]) for name, group in groups.items()})

    def keywords(self) -> dict[str, Any]:
        """Every option by its name: the reverse of `from_keywords`."""
        return {name: value for group in vars(self).values() for name, value in vars(group).items()}
