"""The built-in model families and draft families. Like any plugin, this package imports only `core.api`.

Each family has a torch-free description for the planner, and torch modules for the engine.
"""

from core.api import hookimpl
from core.api.models import DraftFamily, ModelFamily
from core.models.bert import description as bert
from core.models.deepseek import description as deepseek
from core.models.deepseek import mtp_description as mtp
from core.models.eagle import description as eagle
from core.models.fallback import description as fallback
from core.models.gemma import description as gemma
from core.models.gemma4 import assistant_description as gemma4_assistant
from core.models.gemma4 import description as gemma4
from core.models.glm import description as glm
from core.models.gpt_oss import description as gpt_oss
from core.models.llama import description as llama
from core.models.minimax import description as minimax
from core.models.muse import description as muse
from core.models.nemotron_h import description as nemotron_h
from core.models.qwen3_5 import description as qwen3_5
from core.models.qwen3_vl import description as qwen3_vl


@hookimpl
def core_model_families() -> list[ModelFamily]:
    return [
        llama.FAMILY,
        *deepseek.FAMILIES,
        gemma.FAMILY,
        gemma4.FAMILY,
        glm.FAMILY,
        gpt_oss.FAMILY,
        minimax.FAMILY,
        muse.FAMILY,
        qwen3_5.FAMILY,
        qwen3_vl.FAMILY,
        nemotron_h.FAMILY,
        bert.FAMILY,
        fallback.FAMILY,
    ]


@hookimpl
def core_draft_families() -> list[DraftFamily]:
    return [mtp.FAMILY, glm.MTP, qwen3_5.MTP, nemotron_h.MTP, gemma4_assistant.FAMILY, eagle.FAMILY]
