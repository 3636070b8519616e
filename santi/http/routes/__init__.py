"""The route table. Most handlers are operations; the modules here hold those that need HTTP."""

from functools import partial

from santi.http.routes import console, mail, webhooks
from santi.http.routes.downstreams import ingest_batch
from santi.http.routes.jobs import (
    CAPABILITY_HEADER,
    SOUL_HEADER,
    get_soul_id,
    list_jobs,
)
from santi.http.routes.objects import get_object
from santi.http.routes.service import get_health, get_metrics, get_openapi, rotate_operator_key
from santi.http.routing import Access, Route
from santi.operations import (
    context,
    downstreams,
    effects,
    environment,
    incidents,
    jobs,
    memory,
    objects,
    receipts,
    schedules,
    search,
    service,
    soul_deletion,
    souls,
    strands,
    timeline,
    turn_history,
    turns,
    usage,
)
from santi.operations.webhooks import ensure_webhook, list_webhooks
from santi.streams import frames

_OBJECT_PATH = "/bucket/{soul}/{strand}/{*key}"
_build_job_route = partial(Route, headers=(SOUL_HEADER,), bindings={"soul_id": get_soul_id})
_build_resumable_route = partial(
    Route,
    headers=("last-event-id",),
    bindings={"last_event_id": lambda exchange: exchange.get_header("last-event-id")},
)


def _build_environment_routes(scope: str) -> list[Route]:
    path = f"/{scope}s/{{owner}}/environment"
    build_route = partial(Route, bindings={"scope": lambda _: scope})
    return [
        build_route("GET", path, environment.list_variables, name=f"list_{scope}_environment"),
        build_route("POST", path, environment.declare_variable, name=f"declare_{scope}_variable"),
        build_route(
            "DELETE", path + "/{name}", environment.end_variable, name=f"end_{scope}_variable"
        ),
    ]


ROUTES_BY_TAG: dict[str, list[Route]] = {
    "console": [
        Route(
            "GET",
            "/",
            console.get_console_file,
            name="console_page",
            prefix="",
            access=Access.OPEN,
            bindings={"name": lambda _: "index.html"},
        ),
        Route(
            "GET",
            "/console/{*name}",
            console.get_console_file,
            name="console_file",
            prefix="",
            access=Access.OPEN,
        ),
    ],
    "context": [
        Route("POST", "/strands/{strand_id}/materials", context.get_material),
        Route("GET", "/strands/{strand_id}/budget", context.get_budget),
        Route("POST", "/strands/{strand_id}/compact", context.compact_strand, name="compact"),
        Route("GET", "/compacts/{compact_id}", context.query_compact),
    ],
    "downstreams": [
        Route("POST", "/downstreams", downstreams.register_downstream),
        Route("GET", "/downstreams", downstreams.list_downstreams),
        Route("POST", "/downstreams/{zone_id}/rotate", downstreams.rotate_downstream),
        Route("DELETE", "/downstreams/{zone_id}", downstreams.remove_downstream),
        Route("POST", "/ingest", downstreams.ingest_message, name="ingest", access=Access.ZONE),
        Route("POST", "/ingest/batch", ingest_batch, access=Access.ZONE),
        Route("GET", "/turn-events", downstreams.list_turn_events, access=Access.ZONE),
        Route(
            "GET",
            "/turn-events/stream",
            downstreams.subscribe_to_zone,
            name="turn_event_wake_ups",
            access=Access.ZONE,
            events=frames.ZONE,
        ),
    ],
    "effects": [
        Route("GET", "/effects", effects.list_effects),
        Route("GET", "/effects/{effect_id}", effects.get_effect),
        Route("POST", "/effects/{effect_id}/approve", effects.approve_effect),
        Route("POST", "/effects/{effect_id}/deny", effects.deny_effect),
        Route("POST", "/effects/{effect_id}/resolve", effects.resolve_effect),
    ],
    "environment": _build_environment_routes("soul") + _build_environment_routes("strand"),
    "errors": [
        Route("GET", "/errors", incidents.list_active_errors),
        Route("POST", "/errors/acknowledge", incidents.acknowledge_errors),
        Route(
            "GET",
            "/errors/events",
            incidents.subscribe_to_errors,
            name="error_events",
            events=frames.ERRORS,
        ),
        Route("GET", "/errors/{kind}/{scope_id}", incidents.list_errors),
        Route("GET", "/strands/{strand_id}/errors", incidents.list_strand_errors),
    ],
    "jobs": [
        Route(
            "POST",
            "/jobs",
            jobs.create_job,
            status=202,
            headers=(CAPABILITY_HEADER,),
            bindings={"capability": lambda exchange: exchange.get_header(CAPABILITY_HEADER)},
        ),
        Route("GET", "/jobs", list_jobs, headers=(SOUL_HEADER,)),
        _build_job_route("GET", "/jobs/{job_id}", jobs.get_job),
        _build_job_route("GET", "/jobs/{job_id}/logs", jobs.get_job_logs),
        _build_job_route("POST", "/jobs/{job_id}/cancel", jobs.cancel_job),
        _build_job_route("POST", "/jobs/{job_id}/ack", jobs.acknowledge_job),
    ],
    "mail": mail.ROUTES,
    "metrics": [Route("GET", "/metrics", get_metrics, name="metrics", prefix="")],
    "objects": [
        Route(
            "PUT",
            _OBJECT_PATH,
            objects.put_object,
            raw_bodies=("application/octet-stream",),
            bindings={"chunks": lambda exchange: exchange.request.body.iterate_chunks()},
        ),
        Route("GET", _OBJECT_PATH, get_object),
        Route("DELETE", _OBJECT_PATH, objects.delete_object),
        Route("GET", "/bucket/{soul}/{strand}", objects.list_objects),
    ],
    "receipts": [
        Route("GET", "/receipts/{inbox_id}", receipts.get_receipt, access=Access.OPERATOR_OR_ZONE),
        Route("POST", "/receipts/{inbox_id}/withdraw", receipts.withdraw_receipt, name="withdraw"),
        Route("GET", "/receipts", receipts.list_unanswered),
        Route("GET", "/receipts/failed", receipts.count_failed_receipts),
        Route("GET", "/strands/{strand_id}/inbox", receipts.list_inbox),
    ],
    "schedules": [
        Route("POST", "/schedules", schedules.add_schedule),
        Route("GET", "/schedules", schedules.list_schedules),
        Route("GET", "/schedules/{schedule_id}", schedules.get_schedule),
        Route("DELETE", "/schedules/{schedule_id}", schedules.remove_schedule),
    ],
    "search": [Route("GET", "/search", search.search_transcripts, name="search")],
    "service": [
        Route(
            "GET", "/health", get_health, name="health", access=Access.OPEN, other_statuses=(503,)
        ),
        Route("GET", "/status", service.get_status, name="status"),
        _build_resumable_route(
            "GET",
            "/events",
            service.subscribe_to_overview,
            name="overview_events",
            events=frames.OVERVIEW,
        ),
        Route("POST", "/reload", service.reload_settings),
        Route("POST", "/operator-key/rotate", rotate_operator_key),
        Route("GET", "/openapi.json", get_openapi),
    ],
    "souls": [
        Route("POST", "/souls", souls.create_soul),
        Route("GET", "/souls", souls.list_souls),
        Route("GET", "/souls/{soul_id}", souls.get_soul),
        Route("PATCH", "/souls/{soul_id}", souls.configure_soul),
        Route("DELETE", "/souls/{soul_id}", soul_deletion.delete_soul),
        Route("GET", "/souls/{soul_id}/inventory", soul_deletion.get_soul_inventory),
        Route("GET", "/souls/{soul_id}/memory", memory.get_soul_memory),
        Route("PUT", "/souls/{soul_id}/memory", memory.replace_soul_memory),
        Route("GET", "/usage", usage.list_usage),
    ],
    "strands": [
        Route("POST", "/strands", strands.create_strand),
        Route("GET", "/strands", strands.list_strands),
        Route("PATCH", "/strands/{strand_id}", strands.configure_strand),
        Route("DELETE", "/strands/{strand_id}", strands.end_strand),
        Route("POST", "/strands/{strand_id}/fork", strands.fork_strand),
        _build_resumable_route(
            "GET",
            "/strands/{strand_id}/events",
            strands.subscribe_to_strand,
            name="strand_events",
            access=Access.OPERATOR_OR_ZONE,
            events=frames.STRAND,
        ),
    ],
    "timeline": [
        Route("GET", "/strands/{strand_id}", timeline.get_strand),
        Route("GET", "/strands/{strand_id}/messages", timeline.list_messages),
        Route("GET", "/strands/{strand_id}/timeline", timeline.list_entries),
        Route("GET", "/strands/{strand_id}/runtime", timeline.get_runtime),
        Route("GET", "/results/{result_id}/images", timeline.list_result_images),
    ],
    "turns": [
        Route("POST", "/strands/{strand_id}/send", turns.send_message, name="send"),
        Route("POST", "/strands/{strand_id}/drive", turns.drive_strand, name="drive"),
        Route("POST", "/strands/{strand_id}/pause", turns.pause_strand),
        Route("POST", "/strands/{strand_id}/resume", turns.resume_strand),
        Route("POST", "/strands/drive", turns.drive_held),
        Route(
            "POST", "/strands/{strand_id}/stop", turns.stop_strand, access=Access.OPERATOR_OR_ZONE
        ),
        Route("POST", "/turns/{turn_id}/stop", turns.stop_turn, access=Access.OPERATOR_OR_ZONE),
        Route("GET", "/turns", turn_history.list_turns),
        Route("GET", "/turns/{turn_id}", turns.get_turn),
    ],
    "webhooks": [
        Route("POST", "/webhooks", ensure_webhook),
        Route("GET", "/webhooks", list_webhooks),
        Route(
            "POST",
            "/webhooks/{name}",
            webhooks.deliver_webhook,
            access=Access.OPEN,
            status=202,
            other_statuses=(200,),
            raw_bodies=("application/json", "application/x-www-form-urlencoded"),
            headers=webhooks.HEADERS,
        ),
    ],
}
ROUTES = [route for routes in ROUTES_BY_TAG.values() for route in routes]
