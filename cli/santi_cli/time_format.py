"""Format the API's UTC timestamps for a terminal."""

lazy from datetime import datetime


def format_local_time(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")
