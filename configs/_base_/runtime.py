custom_imports = dict(imports=["crowd_yolo_mmdet"])
default_scope = "mmdet"

# `crowd-yolo train` adds the package's hooks to any config. They are listed here for MMDetection's train.py.
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=20),
    # Set `interval` for periodic checkpoints in MMEngine's format, or `save_best`.
    checkpoint=dict(type="CheckpointHook", max_keep_ckpts=2),
    visualization=dict(type="DetVisualizationHook"),
    resume=dict(type="ResumeHook"),
    model_file=dict(type="ModelFileHook"),
    finite_loss=dict(type="FiniteLossHook"),
    curves=dict(type="TrainingCurvesHook"),
    cpu_tuning=dict(type="CpuTuningHook"),
    operating_point=dict(type="OperatingPointHook"),
)
visualizer = dict(type="DetLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")], name="visualizer")
env_cfg = dict(mp_cfg=dict(opencv_num_threads=0), dist_cfg=dict(backend="nccl"))
log_processor = dict(type="LogProcessor", window_size=20, by_epoch=True)
load_from = None
resume = False
