"""Settings: flags over one TOML file, over Slurm's files if asked, over the defaults."""

from jobacct.collector.config.load import add_options, load_settings
from jobacct.collector.config.settings import Settings

__all__ = ["Settings", "add_options", "load_settings"]
