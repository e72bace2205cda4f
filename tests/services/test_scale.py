"""Planning on a crowded server."""

import pytest

from tests import crowd

pytestmark = [pytest.mark.services, pytest.mark.timed]


def test_five_thousand_vectors(shared, server):
    crowd.fill(server[1])
    assert crowd.planning_seconds(shared) < 0.1
