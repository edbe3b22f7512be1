// Loads a broker with franz-go clients, or an object store, and prints one figure as JSON.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"os"
	"runtime/debug"
	"syscall"
	"time"
)

var (
	bootstrap  = flag.String("bootstrap", "", "the broker's address, or for delay the S3 server's")
	topic      = flag.String("topic", "", "a topic that exists")
	group      = flag.String("group", "", "an unused group id, or the start of several")
	protocol   = flag.String("protocol", "classic", "for settle: classic or consumer")
	clients    = flag.Int("clients", 1, "members for settle, logins, groups for commit, requests at once for download")
	partitions = flag.Int("partitions", 1, "the topic's for settle, those in each request for commit")
	duration   = flag.Duration("duration", time.Second, "for commit, what delay adds, and the wait before logins")
)

func cpuSeconds() float64 {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	flag.Parse()
	measure := map[string]func(context.Context) float64{
		"settle": settle, "commit": commit, "failover": failover, "producers": producers,
		"download": download, "delay": delay, "logins": logins,
	}[flag.Arg(0)]
	if measure == nil || (*bootstrap == "" && flag.Arg(0) != "download") {
		log.Fatal("usage: groupload -bootstrap HOST:PORT [FLAG...] settle|commit|failover|producers|delay|logins\n" +
			"       groupload [-clients N] download FILE|URL...")
	}
	// The clients may share the broker's cores, so they spend memory to save time.
	debug.SetGCPercent(400)
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()

	started := time.Now()
	figure := measure(ctx)
	cores := cpuSeconds() / time.Since(started).Seconds()
	check(json.NewEncoder(os.Stdout).Encode(map[string]float64{"figure": figure, "cores": cores}))
}
