"""What a DHT should hold, written as plainly as possible."""


class Model:
    def __init__(self):
        self.entries = {}  # (key, subkey) -> (value, expiration)

    def live(self, key, now):
        return {subkey: entry for (held, subkey), entry in self.entries.items() if held == key and entry[1] > now}

    def store(self, key, value, expiration, subkey, now):
        live = self.live(key, now)
        rivals = [other for other in live if other == subkey or other is None or subkey is None]
        if expiration <= now or any(live[other][1] >= expiration for other in rivals):
            return False
        for other in rivals:
            del self.entries[key, other]
        self.entries[key, subkey] = (value, expiration)
        return True

    def get(self, key, now):
        live = self.live(key, now)
        if None in live or not live:
            return live.get(None)
        return live, max(expiration for _, expiration in live.values())
