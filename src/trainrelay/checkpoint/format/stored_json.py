"""JSON from the store, which anyone with access to the store may have written."""

import json
from typing import Any

from trainrelay.errors import Damaged


def parse(content: bytes | str, name: str) -> Any:
    try:
        return json.loads(content)
    except RecursionError:
        raise Damaged(f"{name} cannot be read: its JSON is nested too deep") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{name} cannot be read as JSON: {error}") from None
    except ValueError:
        raise Damaged(f"{name} cannot be read: it holds a number with too many digits") from None
