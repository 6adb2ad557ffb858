"""Names the shape in pictures that it draws itself. A script for the stock Trainer:

anychip run examples/tasks/image_classification.py [MODEL]
"""

import random
import sys

from PIL import Image, ImageDraw
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments, set_seed

MODEL = sys.argv[1] if len(sys.argv) > 1 else "facebook/dinov2-small"
CORNERS = {"triangle": 3, "square": 4, "circle": 60}

set_seed(0)
processor = AutoImageProcessor.from_pretrained(MODEL, size={"shortest_edge": 56}, do_center_crop=False)


def draw(shape):
    image = Image.new("RGB", (56, 56))
    centre, colour = (random.randint(24, 32), random.randint(24, 32)), tuple(random.choices(range(128, 256), k=3))
    ImageDraw.Draw(image).regular_polygon((centre, 22), CORNERS[shape], rotation=random.randrange(360), fill=colour)
    return processor(image, return_tensors="pt").pixel_values[0]


def examples(each):
    return [{"pixel_values": draw(shape), "label": label} for label, shape in enumerate(CORNERS) for _ in range(each)]


trainer = Trainer(
    model=AutoModelForImageClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(CORNERS)), ignore_mismatched_sizes=True
    ),
    args=TrainingArguments("runs/image-classification", learning_rate=2e-5, eval_strategy="epoch", eval_on_start=True),
    train_dataset=examples(16),
    eval_dataset=examples(8),
    processing_class=processor,
    compute_metrics=lambda output: {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()},
)
trainer.train()
trainer.save_model()
