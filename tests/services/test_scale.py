"""A crowded server. It comes last in the longer group, so that it is timed alone and no other test lists the crowd."""

import pytest

from tests import crowd

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("servers")]


def test_five_thousand_vectors(shared, server):
    crowd.fill(server[1])
    assert crowd.planning_seconds(shared) < 0.1
