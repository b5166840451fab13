"""A Kademlia table of expiring records, by which peers find each other."""

from covey.dht.dht import DHT
from covey.dht.node import DHTNode
from covey.dht.routing import DHTID

__all__ = ["DHT", "DHTID", "DHTNode"]
