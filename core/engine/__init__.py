"""From a Plan to tokens: building, scheduling, running and sampling. It knows nothing of text or HTTP."""
