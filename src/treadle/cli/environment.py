"""Loading a `.env` file into the environment."""

import os


def load_env_file(path: str | os.PathLike[str]) -> None:
    """Set the file's variables, except those that are set already. A missing file sets nothing."""
    # A virtual environment may be a folder of this name, and a password manager may serve it as a pipe.
    if os.path.exists(path) and not os.path.isdir(path):
        from dotenv import load_dotenv

        from treadle.files.env import env_stream

        load_dotenv(stream=env_stream(path))
