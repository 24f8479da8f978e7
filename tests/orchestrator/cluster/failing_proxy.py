"""A proxy for the test S3 server that responds with 503 while the file `sys.argv[1]` exists."""

import asyncio
import sys
from pathlib import Path

SERVICES_ADDRESS, OUTAGE_FILE = "10.77.0.2", Path(sys.argv[1])
UNAVAILABLE_RESPONSE = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
)


async def relay_stream(reader, writer, client=None):
    """Copy `reader` to `writer`. During an outage, send `client` a 503 response instead."""
    try:
        while data := await reader.read(2**16):
            method = data[:8].partition(b" ")[0]
            if (
                client
                and OUTAGE_FILE.exists()
                and method in (b"HEAD", b"GET", b"PUT", b"POST", b"DELETE")
            ):
                print("refused", method.decode(), flush=True)
                client.write(UNAVAILABLE_RESPONSE)
                while await reader.read(2**16):
                    pass
                break
            writer.write(data)
            await writer.drain()
    except OSError:
        pass
    writer.close()


async def handle_connection(reader, writer):
    """Relay one client connection to and from the S3 server."""
    s3_reader, s3_writer = await asyncio.open_connection(SERVICES_ADDRESS, 8333)
    await asyncio.gather(relay_stream(reader, s3_writer, writer), relay_stream(s3_reader, writer))


async def main():
    """Serve on port 8334 until the process is killed."""
    server = await asyncio.start_server(handle_connection, SERVICES_ADDRESS, 8334)
    print("listening", flush=True)
    await server.serve_forever()


asyncio.run(main())
