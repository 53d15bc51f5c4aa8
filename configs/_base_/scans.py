# Whole scans at 416. With `data_root=None` these are the synthetic parcels; `--data` fills it in.

# Loader processes take cores from the network, so a small machine has none. (An import statement would make MMEngine
# parse this file in its other syntax.)
workers = min(8, __import__("crowd_yolo_mmdet.cpu_count").cpu_count.get_cpu_count() // 4)

train_pipeline = [
    dict(type="LoadScan", keep_mb=2048),
    dict(type="LoadCrowdAnnotations"),
    dict(type="ItemCrop", size=416, scale=416, max_size=416, zoom=(0.8, 1.25)),
    dict(type="PackCrowdInputs"),
]
test_pipeline = [
    dict(type="LoadScan"),
    dict(type="ImInfoResize", scale=416, max_size=416),
    dict(type="LoadAnnotations"),
    dict(type="PackCrowdInputs"),
]
train_dataloader = dict(
    batch_size=16,
    num_workers=workers,
    persistent_workers=workers > 0,  # so that they keep their decoded scans
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="CrowdDataset", data_root=None, split="train", pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=8,
    num_workers=workers,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="CrowdDataset", data_root=None, split="val", test_mode=True, pipeline=test_pipeline),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="CrowdMetric", false_per_image=1.0)
test_evaluator = val_evaluator
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
