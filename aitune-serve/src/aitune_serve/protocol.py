"""Reading a request's JSON, and writing a response's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response

from aitune_serve.errors import RequestError

MAX_INPUTS = 2048


class Body(pydantic.BaseModel):
    """Unknown fields are kept, since clients send many that change nothing, such as `model` and `user`."""

    model_config = pydantic.ConfigDict(extra="allow", allow_inf_nan=False)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


OneOrMore = pydantic.BeforeValidator(_listed)
Texts = Annotated[list[str], pydantic.Field(min_length=1, max_length=MAX_INPUTS), OneOrMore]
_Body = TypeVar("_Body", bound=pydantic.BaseModel)


async def read_json(request: Request, cls: type[_Body]) -> _Body:
    """Whatever the content type says, since `curl --data` calls JSON a form."""
    try:
        return cls.model_validate_json(await request.body())
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        raise RequestError(f"{param or 'The body'}: {first['msg']}.", param or None) from None


def refuse_unsupported(given: Mapping[str, Any] | None, neutral: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse the fields that would change the answer. `neutral` has the values of each that do not."""
    for name, values in neutral.items():
        if given and given.get(name) not in (None, *values):
            raise RequestError(f"This server does not support {name} with that value. Leave it out.", name)


def to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=lambda array: array.tolist())


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")
