"""The dashboard with a large state."""

import random
import time

from server_process import ServerProcess
from simulated_service import SimulatedService

CONFIG = '[budgets."Q1 - Brand - Prospecting - DE/AT/CH"]\namount = 0.2'
PLACEMENT_PREFIX = "/19968336/publisher-network.example/homepage/desktop/above-the-fold/leaderboard"


def test_dashboard_fits_the_viewport_with_30_days_and_1000_placements(tmp_path, request):
    rng, campaigns = random.Random(0), [CONFIG.split('"')[1], None, None]
    with SimulatedService(tmp_path, CONFIG, time.time() // 1 - 30 * 86_400) as service:
        for index in range(12_000):
            bid = service.request_bid(
                2.4, placement=f"{PLACEMENT_PREFIX}-{index % 1_000}", current_bid=1.7, campaign=campaigns[index % 3]
            )
            if bid["price"]:
                service.send_notice("win" if bid["price"] > rng.lognormvariate(0, 0.4) else "loss", bid["id"])
            if index % 67 == 66:
                service.advance_clock(6)
                service.simulate_suspension(14_394)
    # Start the browser only after the simulation, because their event loops cannot run at the same time.
    with ServerProcess(tmp_path, CONFIG, "--state", "state.sqlite") as server:
        assert len(server.get("/v1/stats", placements=2_000)["placements"]) == 1_000
        assert len(server.get("/v1/history")["14400"]) > 170
        for width in (1280, 390):
            page = request.getfixturevalue("browser").new_page(viewport={"width": width, "height": 900})
            page.goto(server.url)
            page.wait_for_selector("#placements tbody tr")
            page.screenshot(path=tmp_path / f"{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("tbody tr").count() < 60
            page.fill("#search", "leaderboard-777")
            page.wait_for_selector("#placements >> text=leaderboard-777")
