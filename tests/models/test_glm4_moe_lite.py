from tests.models.conformance import Conformance
from tests.models.test_deepseek_v3 import SIZES


class TestGlm4MoeLite(Conformance):
    settings = SIZES | {
        "model_type": "glm4_moe_lite",
        "mlp_layer_types": ["sparse", "dense", "sparse"],
        "attention_bias": True,
        "v_head_dim": 40,
    }
