def is_hccl_available() -> bool:
    return True
