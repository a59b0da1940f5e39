"""What snugfit knows about devices: their memory, allocators, rates and settings."""
