"""The lazy reader that every format implements, and the machinery that reads tensors from one."""
