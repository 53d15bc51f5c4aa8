# Whole scans at Caffe's size: 600 on the short edge, and at most 1000 on the long one.
resize = dict(type="ImInfoResize", scale=600, max_size=1000)
train_pipeline = [
    dict(type="LoadScan"),
    dict(type="LoadCrowdAnnotations"),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    resize,
    dict(type="PackCrowdInputs"),
]
test_pipeline = [dict(type="LoadScan"), resize, dict(type="LoadAnnotations"), dict(type="PackCrowdInputs")]

train_dataloader = dict(
    batch_size=2,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="CrowdDataset", data_root=None, pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=1,  # upstream detectors pad a batch to its largest image, which changes the others' results
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="CrowdDataset", data_root=None, test_mode=True, pipeline=test_pipeline),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="CrowdMetric")
test_evaluator = val_evaluator
