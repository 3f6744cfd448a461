"""Loading a `.env` file into the environment."""

import os

from treadle.errors import ConfigError


def load_env_file(path: str | os.PathLike[str]) -> None:
    """Set the file's variables, except those that are set already. A missing file sets nothing."""
    # A virtual environment may be a folder of this name, and a password manager may serve it as a pipe.
    if os.path.exists(path) and not os.path.isdir(path):
        from dotenv import load_dotenv

        from treadle.files.env import env_stream

        stream = env_stream(path)
        try:
            load_dotenv(stream=stream)
        except ValueError:
            raise ConfigError(
                f"{path} has a character that this system's environment cannot hold. "
                "Save the whole file as UTF-8, and use a UTF-8 locale."
            ) from None
