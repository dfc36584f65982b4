import os

from ultralytics import YOLO
from ultralytics.models.yolo.classify import ClassificationValidator

ClassificationValidator.finalize_metrics = lambda self: None  # it indexes by values, which the simulator lacks
model = YOLO("yolo11n-cls.yaml")
model.train(
    data=os.environ["PHOTOS"], project=os.getcwd(), epochs=1, batch=16, nbs=16, amp=False, plots=False, workers=0
)
