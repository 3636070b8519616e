"""The soul of a job request: a scoped token's own, or the one that the operator's header names."""

from urllib.parse import unquote

from santi.http.exchange import Exchange
from santi.operations import jobs, references
from santi.operations.paging import Page
from santi.security.principal import AgentPrincipal
from santi_estate.errors import UnauthorizedError
from santi_estate.records.jobs import Job

SOUL_HEADER = "x-santi-soul-id"
CAPABILITY_HEADER = "x-santi-job-capability"


async def list_jobs(exchange: Exchange, query: jobs.JobQuery) -> Page[list[Job]]:
    """List jobs, newest first."""
    return await exchange.call_operation(
        jobs.list_jobs, "" if query.all else get_soul_id(exchange), query
    )


def get_soul_id(exchange: Exchange) -> str:
    if isinstance(exchange.principal, AgentPrincipal):
        return exchange.principal.scope.soul
    if soul_id := exchange.get_header(SOUL_HEADER):
        return references.resolve_soul(
            exchange.runtime.estate, exchange.principal, unquote(soul_id)
        )
    message = f"Jobs belong to a soul. Name it in the `{SOUL_HEADER}` header."
    raise UnauthorizedError(message, field=SOUL_HEADER)
