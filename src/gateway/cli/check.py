"""`gateway check`: loads the models just as `serve` would, and reports."""

from gateway.cli import console, report
from gateway.config.settings import Settings
from gateway.core.calls import Call, Options
from gateway.core.errors import LoadError, RequestError
from gateway.service.admission import admit
from gateway.service.model import ServedModel
from gateway.service.registry import Registry


async def check(settings: Settings) -> None:
    registry = Registry(settings)
    try:
        await registry.start(console.show_progress)
        for model in registry.models:
            await _compute_one_token(model)
        print("\n\n".join(report.details(model) for model in registry.models))
    finally:
        await registry.close()


async def _compute_one_token(model: ServedModel) -> None:
    try:
        await (await admit(model, Call(model=None, prompts=[[0]], options=Options(max_tokens=1)))).collect()
    except RequestError as error:
        raise LoadError(f"{model.plan.name} loads, but can't answer. {error}") from None
