"""The routing table: each method and path, with its handler and types."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

from bidshade.service.http import schemas
from bidshade.service.http.batches import create_batch_decoder
from bidshade.service.http.bidding_api import BiddingApi
from bidshade.service.http.operator_api import OperatorApi
from bidshade.service.node import Node
from bidshade.service.openrtb.requests import Envelope
from bidshade.service.reporting.request_metrics import RequestMetrics
from bidshade.service.storage import records

JSON_MEDIA_TYPE, BINARY_MEDIA_TYPE = "application/json", "application/octet-stream"
NOTICE_PATHS = {
    "/v1/notice/win": records.WIN,
    "/v1/notice/loss": records.OUTBID,
    "/v1/notice/billing": records.BILLED,
    "/v1/notice/click": records.CLICKED,
    "/v1/notice/conversion": records.CONVERTED,
}


class HttpRoute(NamedTuple):
    """One operation. `handler` takes the decoded body if `body_type` is set, and otherwise the query parameters.

    It may be a coroutine function. A result of type bytes is sent unchanged, and any other is encoded as JSON.
    """

    handler: Callable[..., Any]
    summary: str  # shown in /openapi.json
    body_type: Any = None
    response_type: Any = dict[str, Any]
    media_type: str = JSON_MEDIA_TYPE
    is_public: bool = False  # needs no API key
    query_types: Mapping[str, type] | None = None
    decoder: Callable[[bytes], Any] | None = None  # replaces the strict decoder of `body_type`
    accepts_file: bool = False  # the raw body is the handler's second argument
    redacted_handler: Callable[..., Any] | None = None  # for a request to a public route without the API key


def create_routes(node: Node, request_metrics: RequestMetrics) -> dict[tuple[str, str], HttpRoute]:
    """Return the routes, keyed by (method, path)."""
    bidding, operator, arm_query = BiddingApi(node), OperatorApi(node, request_metrics), {"arm": str}
    post_routes = {
        "/v1/bid": HttpRoute(bidding.handle_bid, "Price one auction", schemas.BidBody, schemas.BidReply),
        "/v1/bids": HttpRoute(
            bidding.handle_bid_batch, "Price a batch of auctions", schemas.BidBatch, list[dict[str, Any]],
            decoder=create_batch_decoder(schemas.BidBatch, schemas.BidBody),
        ),
        "/v1/explain": HttpRoute(
            bidding.handle_explain, "Explain a bid without making it", schemas.BidBody, schemas.ExplainReply
        ),
        "/v1/feedback": HttpRoute(
            bidding.handle_feedback, "Report the outcome of one bid or a batch", schemas.FeedbackOrBatch,
            schemas.Accepted | list[dict[str, Any]],
            decoder=create_batch_decoder(schemas.FeedbackOrBatch, schemas.FeedbackBody),
        ),
        "/v1/openrtb": HttpRoute(bidding.handle_openrtb, "Shade an OpenRTB BidResponse", Envelope),
        "/v1/route": HttpRoute(bidding.handle_route, "Choose an exchange", schemas.RouteBody, schemas.RouteReply),
        "/v1/route/feedback": HttpRoute(
            bidding.handle_route_feedback, "Report a routed outcome", schemas.RouteFeedbackBody, schemas.Accepted
        ),
        "/v1/rollout": HttpRoute(operator.set_rollout, "Change the rollout", schemas.RolloutBody),
        "/v1/budgets": HttpRoute(operator.set_budget, "Add, change or remove a budget", schemas.BudgetBody),
        "/v1/budgets/reconcile": HttpRoute(operator.reconcile_spend, "Submit a billing report", schemas.ReconcileBody),
        "/v1/model": HttpRoute(operator.upload_model, "Deploy a model file", query_types=arm_query, accepts_file=True),
        "/v1/model/rollback": HttpRoute(operator.roll_back_model, "Restore the previous model", query_types=arm_query),
    }  # fmt: skip
    get_routes = {
        "/v1/rollout": HttpRoute(lambda query: node.rollout.current.to_dict(), "Get the current rollout"),
        "/v1/budgets": HttpRoute(operator.get_budgets, "Get each budget's period, plan and spend"),
        "/v1/model": HttpRoute(
            operator.download_model, "Download an arm's model file", None, str, BINARY_MEDIA_TYPE, query_types=arm_query
        ),
        "/v1/backup": HttpRoute(operator.create_backup, "Download an SQLite backup", None, str, BINARY_MEDIA_TYPE),
        "/v1/stats": HttpRoute(
            operator.get_stats, "Get the saving and all results",
            query_types={"placements": int, "campaigns": int, "search": str},
        ),
        "/v1/history": HttpRoute(operator.get_history, "Get spend, win rate and the saving over time"),
        "/v1/curves": HttpRoute(operator.get_win_curves, "Get the win curves of the busiest placements"),
        "/v1/paths": HttpRoute(operator.get_paths, "Rank paths by domain", query_types={"domains": int, "search": str}),
        "/metrics": HttpRoute(operator.get_metrics, "Get Prometheus metrics", None, str, "text/plain; version=0.0.4"),
        "/healthz": HttpRoute(
            operator.get_health, "Get readiness and problems", is_public=True,
            redacted_handler=operator.get_redacted_health,
        ),
        "/": _create_asset_route("dashboard.html", "text/html"),
        "/dashboard.css": _create_asset_route("dashboard.css", "text/css"),
    }  # fmt: skip
    for script in ("dashboard.js", "dashboard.parts.js", "dashboard.charts.js", "dashboard.answer.js"):
        get_routes[f"/{script}"] = _create_asset_route(script, "text/javascript")
    for path, kind in NOTICE_PATHS.items():
        get_routes[path] = post_routes[path] = HttpRoute(
            partial(bidding.handle_notice, kind), "Record a notice", response_type=schemas.Accepted, is_public=True
        )
    tables = {"POST": post_routes, "GET": get_routes}
    return {(method, path): route for method, table in tables.items() for path, route in table.items()}


def _create_asset_route(name: str, media_type: str) -> HttpRoute:
    content = (files("bidshade.service.http") / "dashboard" / name).read_bytes()
    return HttpRoute(lambda query: content, "Get a dashboard file", None, str, f"{media_type}; charset=utf-8")
