import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as fresh:
        yield fresh


@pytest.fixture(params=["old control flow", "new control flow"])
def control_flow(request):
    v1 = tf.compat.v1
    switch = {True: v1.enable_control_flow_v2, False: v1.disable_control_flow_v2}
    before = v1.control_flow_v2_enabled()
    switch[request.param.startswith("new")]()
    yield
    switch[before]()
