"""Messages made on a Dask worker name options as the caller would."""

import pickle
from functools import partial

from nncov.errors import option, use_option_formatter
from nncov.io.cluster import Cluster


class PicklingClient:
    def submit(self, call, **_):
        return pickle.loads(pickle.dumps(call))


def format_flag(name, value):
    return f"--{name}"


def test_a_job_uses_the_formatter_of_its_caller():
    with use_option_formatter(format_flag):
        job = Cluster(PicklingClient(), []).submit(partial(option, "labels"))
    assert (job(), option("labels")) == ("--labels", "labels=")
