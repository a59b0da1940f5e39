"""The one description of the hardware."""

from snugfit._hardware.calibration import calibrated_cards
from snugfit._hardware.cards import Card, assumed_card, assuming, assumption, card_named, card_of, is_real
from snugfit._hardware.devices import CPU, META, concrete_device, hardware, rng_states, set_rng_states
from snugfit._hardware.host_buffers import addressable, copy_rows, host_zeros, is_left_on_host
from snugfit._hardware.host_memory import free_host_bytes
from snugfit._hardware.rates import LINKS, TransferRates
from snugfit._hardware.settings import Settings
from snugfit._hardware.streams import streams_of
