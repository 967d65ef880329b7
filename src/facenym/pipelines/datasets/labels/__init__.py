"""Carrying COCO, YOLO and Pascal VOC labels over to the output. Each document is edited, so no field is lost."""
