"""Every setting, once. A line of `Settings` is a TOML key, a flag, a typed attribute and a row of `jobacct config`."""

from typing import Any, NamedTuple

from jobacct.collector.config import values as v
from jobacct.collector.core.units import Frequency, parse_duration, parse_frequency, parse_size


class Option(NamedTuple):
    parse: v.Parser
    default: Any
    metavar: str  # empty for a switch
    help: str


class Assignment(NamedTuple):
    """A value not yet parsed, and where it stands."""

    key: str
    value: object
    origin: str


def _option(parse: v.Parser, default: object, metavar: str, help: str) -> Any:
    return Option(parse, default, metavar, help)


def _one_of(words: str, help: str) -> Any:
    """The first word is the default."""
    return Option(v.choice(*words.split("|")), words.partition("|")[0], words, help)


def _switch(default: bool, help: str) -> Any:
    return Option(v.boolean, default, "", help)


_size_limit, _time_limit = v.limit(parse_size), v.limit(parse_duration)
_percent = v.number(0, 65533, "%")


class Settings:
    """The values in force: bytes, seconds and watts. A limit of None is no limit. `Settings()` has the defaults."""

    # Not a dataclass: generating one of this size would add a millisecond to every launch.
    mem: int | None = _option(_size_limit, None, "SIZE", "memory limit; a bare number is MiB")
    swap: int | None = _option(parse_size, None, "SIZE", "swap allowed on top of the memory limit")
    vsize_factor: float | None = _option(v.limit(_percent), None, "PERCENT", "virtual memory limit, as a share of mem")
    time: float | None = _option(_time_limit, None, "DURATION", "wall-clock limit; a bare number is minutes")
    cpu_time: float | None = _option(_time_limit, None, "DURATION", "CPU time limit; a bare number is minutes")
    cpus: float | None = _option(v.number(0.01, 65536), None, "N", "CPU limit, in CPUs; fractions too")
    pids: int | None = _option(v.whole(1, 4194304), None, "N", "most processes and threads at once")
    grace: float = _option(v.seconds(0, 86400), 10.0, "SECONDS", "time from SIGTERM to SIGKILL")
    oom_kill_step: bool = _switch(False, "end the whole step when any of its processes is OOM-killed")
    kill_on_bad_exit: bool = _switch(False, "end the whole step when any of its tasks fails")
    mem_percent: float = _option(v.number(1, 65533, "%"), 100.0, "PERCENT", "the share of mem that is enforced")
    mem_min: int | None = _option(_size_limit, None, "SIZE", "raise smaller memory limits to this")
    mem_max_percent: float | None = _option(v.number(1, 100, "%"), None, "PERCENT", "cap on mem, as a share of RAM")
    swap_percent: float | None = _option(_percent, None, "PERCENT", "swap, if not given, as a share of mem")

    freq: Frequency = _option(parse_frequency, Frequency(), "SPEC", "seconds between samples: 0.1 or task=5,energy=1")
    tracker: str = _one_of("auto|bpf|bcc|netlink|proc", "how processes are followed")
    memory_peak: str = _one_of("exact|sampled", "follow every change of memory, or look at each sample")
    proc_memory: str = _one_of("pss|rss|noshared", "what counts as memory when it is read from /proc")
    filesystems: bool = _switch(False, "count the bytes of each file system, which slows every read on the node")
    network: bool = _switch(True, "count the bytes of TCP and UDP sockets")
    slurm_protocol: str | None = _option(v.release, None, "RELEASE", "the Slurm release whose wire format is used")
    slurm_conf: str | None = _option(v.path, None, "PATH", "also read this slurm.conf and the files beside it")
    quiet: bool = _switch(False, "print no summary")

    history: bool = _switch(True, "keep the step in the history")
    history_max_age_days: float = _option(v.number(0, 36500), 365.0, "DAYS", "forget older steps; 0 keeps all")
    history_max_bytes: int = _option(v.byte_count, 1 << 30, "BYTES", "forget the oldest steps beyond this size")

    metrics: tuple[str, int] | None = _option(v.address, None, "HOST:PORT", "serve Prometheus metrics here")
    metrics_token_file: str | None = _option(v.path, None, "FILE", "a scrape with a token from this file sees jobs")
    metrics_cert_file: str | None = _option(v.path, None, "FILE", "serve them over TLS, with this PEM certificate")
    metrics_key_file: str | None = _option(v.path, None, "FILE", "the certificate's private key")
    metrics_open: bool = _switch(False, "show every job and its owner to whoever reaches the metrics")
    slice: str = _option(v.text, "system.slice", "CGROUP", "the cgroup that holds Slurm's slurmstepd.scope")
    spool: str | None = _option(v.path, None, "FOLDER", "also write each finished record to this folder")
    store_argv: bool = _switch(False, "keep the arguments of the jobs that the node service sees")
    sacct_period: float = _option(v.seconds(0, 86400), 60.0, "SECONDS", "least time between calls of sacct; 0 for none")
    admin_comment: bool = _switch(False, "put each job's summary in Slurm's AdminComment")

    hub: tuple[str, int] | None = _option(v.address, None, "HOST:PORT", "send records to this hub, and read through it")
    hub_user: str | None = _option(v.text, None, "USER", "who runs the hub, if it is not root")
    munge_socket: str | None = _option(v.path, None, "PATH", "munged's socket, if it is not in the usual place")
    hub_listen: tuple[str, int] | None = _option(v.address, None, "HOST:PORT", "where the hub listens, if not at hub")
    hub_dir: str | None = _option(v.path, None, "FOLDER", "where the hub keeps its database")
    hub_staff: tuple[str, ...] = _option(v.words, (), "LIST", "groups that see all jobs, or GROUP:ACCOUNT")
    hub_details_days: float = _option(v.number(0, 36500), 0.0, "DAYS", "forget older series and trees; 0 keeps all")
    hub_max_age_days: float = _option(v.number(0, 36500), 0.0, "DAYS", "keep only monthly totals of older jobs")

    energy: str = _option(v.name, "auto", "SOURCE", "auto, none, rapl, ipmi, hwmon, pm_counters or a site's own")
    energy_idle_watts: float | None = _option(v.number(0, 65534, "W"), None, "WATTS", "idle power, billed to no step")
    energy_timeout: float = _option(v.seconds(0.05, 3600), 10.0, "SECONDS", "deadline for one reading of a sensor")
    energy_start_timeout: float = _option(v.seconds(0.05, 3600), 60.0, "SECONDS", "deadline for its first reading")
    rapl_zones: str = _one_of("packages|psys", "count the packages with their DRAM, or the platform zone alone")
    hwmon_sensors: tuple[str, ...] = _option(v.words, (), "LIST", "files to add up, each as CHIP/FILE")
    ipmi_sensors: tuple[str, ...] = _option(v.words, (), "LIST", "sensors to add up, by name or record id, or DCMI")
    ipmi_device: str = _option(v.path, "/dev/ipmi0", "PATH", "the device of this node's BMC")
    ipmi_host: str | None = _option(v.text, None, "HOST", "reach this node's BMC over the network, at this address")
    ipmi_port: int = _option(v.whole(1, 65535), 623, "PORT", "its UDP port")
    ipmi_interface: str = _one_of("lanplus|lan", "IPMI 2.0, encrypted, or IPMI 1.5")
    ipmi_user: str | None = _option(v.text, None, "NAME", "the BMC account")
    ipmi_password: str | None = _option(v.text, None, "TEXT", "its password; never a flag")
    ipmi_password_file: str | None = _option(v.path, None, "FILE", "a file that holds its password")

    gpu: str = _one_of("auto|none|nvidia|amd", "whose GPUs are metered")
    gpu_period: float = _option(v.seconds(0.02, 3600), 1.0, "SECONDS", "time between readings of the GPUs")
    gpu_timeout: float = _option(v.seconds(0.05, 3600), 30.0, "SECONDS", "deadline for one call to a GPU's driver")

    def __init__(self) -> None:
        vars(self).update({key: option.default for key, option in OPTIONS.items()})
        self.mem_asked: int | None = None  # `mem` before the site's rules
        self.origins: dict[str, str] = {}  # by key, for what is not a default: a flag, or a file

    def __repr__(self) -> str:
        given = (f"{key}={'...' if key in SECRETS else repr(getattr(self, key))}" for key in self.origins)
        return f"Settings({', '.join(given)})"


OPTIONS: dict[str, Option] = {key: value for key, value in vars(Settings).items() if isinstance(value, Option)}
SECRETS = ("ipmi_password",)
LIMITS = ("mem", "swap", "vsize_factor", "time", "cpu_time", "cpus", "pids")
METRICS = tuple(key for key in OPTIONS if key.startswith("metrics"))


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")
