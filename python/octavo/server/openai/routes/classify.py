"""/classify."""

from octavo.core.outputs import RequestOutput
from octavo.server.bodies import Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint
from octavo.server.openai.routes.pooling import InputBody, envelope, pool_inputs


class ClassifyBody(InputBody, kw_only=True):
    """One or more texts to classify."""


async def classify(context: RequestContext, body: ClassifyBody) -> Json:
    classifier, params = context.service.llm.classifier, body.params()

    def result(index: int, output: RequestOutput) -> Json:
        probs = classifier.vector(output, params).tolist()
        label = classifier.classes.labels[probs.index(max(probs))]
        return {"index": index, "label": label, "probs": probs, "num_classes": len(probs)}

    outputs = await pool_inputs(context, body, classifier, params)
    data = await context.offload(lambda: [result(*each) for each in enumerate(outputs)])
    return envelope(context, body, "classify", outputs) | {"data": data}


ENDPOINT = Endpoint("/classify", ClassifyBody, classify)
