import os

from trainrelay import telemetry

os.environ.update(telemetry.OFF, AWS_EC2_METADATA_DISABLED="true")
