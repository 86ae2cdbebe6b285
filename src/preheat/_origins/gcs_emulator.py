from preheat._origins.bucket import BucketOrigin

GcsEmulatorOrigin = BucketOrigin
