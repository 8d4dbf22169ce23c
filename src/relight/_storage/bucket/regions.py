"""Asks S3 which region a bucket is in. A redirect says so in a header, which obstore doesn't pass on."""

import http.client
import re
import ssl
import urllib.request

from relight._storage.bucket.credentials import Options, is_true

_REGION = re.compile(r"[\w-]+", re.ASCII)


def find_region(bucket: str, settings: Options) -> str | None:
    """Returns the region that the store names, if any. S3 tells even those whom it refuses, so this isn't signed."""
    endpoint = settings.get("endpoint")
    if not endpoint:
        url = f"https://s3.{region_in(settings)}.amazonaws.com/{bucket}"
    elif is_true(settings.get("virtual_hosted_style_request")):
        url = endpoint
    else:
        url = f"{endpoint.rstrip('/')}/{bucket}"
    try:
        with _opener(settings).open(urllib.request.Request(url, method="HEAD"), timeout=8) as reply:
            region: str = reply.headers.get("x-amz-bucket-region", "")
    except (OSError, http.client.HTTPException):
        return None
    return region if _REGION.fullmatch(region) else None


def region_in(settings: Options) -> str:
    return str(settings.get("region") or settings.get("default_region") or "us-east-1")


def moved_to(region: str, settings: Options) -> Options:
    """Returns the settings that change when the bucket turns out to be in `region`."""
    endpoint = settings.get("endpoint", "")
    if ".amazonaws.com" not in endpoint:
        return {"region": region}
    endpoint = endpoint.replace(f".{region_in(settings)}.amazonaws.", f".{region}.amazonaws.")
    endpoint = endpoint.replace("s3.amazonaws.", f"s3.{region}.amazonaws.")
    return {"region": region, "endpoint": endpoint, "aws_endpoint_url_s3": endpoint}


def _opener(settings: Options) -> urllib.request.OpenerDirector:
    """Connects as obstore would. It returns a reply of any status, and follows no redirect."""
    context = ssl.create_default_context()
    if is_true(settings.get("allow_invalid_certificates")):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif certificates := settings.get("root_certificate"):
        text = certificates if isinstance(certificates, str) else certificates.decode("ascii", "ignore")
        context.load_verify_locations(cadata=text)
    proxy = settings.get("proxy_url")
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None))
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=context))
    return opener
