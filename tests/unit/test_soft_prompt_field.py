"""A body's `soft_prompt` is applied or refused, and never ignored."""

from types import SimpleNamespace

import pytest

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import RequestError
from adapter_server.http.lease_middleware import LeaseMiddleware
from adapter_server.http.routes import Adapters


@pytest.mark.parametrize("key", [rb"soft_prompt", rb"soft\u005fprompt"])
def test_a_body_that_only_the_routes_parser_reads_is_refused(key):
    leasing = SimpleNamespace(limits=Limits({}, 1, 1, 1000, 100, 1, 1))
    middleware = LeaseMiddleware(None, leasing, None, None)
    with pytest.raises(RequestError, match="no NaN"):
        middleware._read("/v1/completions", Adapters.APPLIED, b'{"%s": [[NaN]]}' % key)
